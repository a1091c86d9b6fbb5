"""Draws a frontal chest phantom. As on a radiograph, the patient's left is the image's right."""

import numpy as np
from PIL import Image

from medreport.data.demo.findings import Finding

SIZE = 128
LUNG, TISSUE, DENSE = 0.18, 0.55, 0.82


def draw_phantom(findings: list[Finding], rng: np.random.Generator) -> Image.Image:
    # Both axes run from -1 to 1; each patient stands a little differently.
    axis = np.linspace(-1, 1, SIZE)
    x, y = np.meshgrid(*(axis * rng.uniform(0.97, 1.03) + rng.uniform(-0.025, 0.025) for _ in "xy"))
    image = np.full((SIZE, SIZE), 0.03)

    def oval(cx: float, cy: float, rx: float, ry: float, edge: float = 0.06) -> np.ndarray:
        return np.clip((1 - np.hypot((x - cx) / rx, (y - cy) / ry)) / edge, 0, 1)

    def paint(where: np.ndarray, value: float) -> None:
        image[:] += where * (value - image)

    centres = {"right": -0.42, "left": 0.42}
    lungs = {s: oval(cx, 0.0, 0.33, 0.78) * (1 - oval(cx, 0.95, 0.5, 0.35)) for s, cx in centres.items()}
    paint(oval(0, 0.15, 0.92, 1.25), TISSUE)
    for lung in lungs.values():
        paint(lung, LUNG)
        image += lung * 0.05 * np.sin(24 * (y + 0.5 * x**2) + rng.uniform(0, 1))  # ribs

    heart = 0.24
    for finding in findings:
        large = finding.size == "large"
        if finding.kind == "cardiomegaly":
            heart = 0.45 if large else 0.35
            continue
        lung, cx = lungs[finding.side], centres[finding.side]
        outward = np.sign(cx)
        match finding.kind:
            case "effusion":
                level = (0.12 if large else 0.42) - 0.3 * (np.abs(x) - 0.42)
                paint(lung * np.clip((y - level) / 0.05, 0, 1), 0.7)
            case "consolidation":
                radius = 0.3 if large else 0.19
                paint(lung * oval(cx, -0.12, radius, radius, edge=0.6) * rng.uniform(0.7, 1, x.shape), 0.72)
            case "nodule":
                radius = 0.14 if large else 0.09
                paint(oval(cx, -0.42, radius, radius, edge=0.2), 0.95)
            case "pneumothorax":
                collapse = 0.3 if large else 0.14
                paint(lung * (1 - oval(cx - outward * collapse / 2, collapse, 0.35, 0.72)), 0.0)
            case "atelectasis":
                paint(lung * oval(cx + outward * 0.1, 0.24, 0.28, 0.09 if large else 0.05, edge=0.4), DENSE)
            case "pacemaker":
                paint(oval(cx + outward * 0.2, -0.66, 0.13, 0.1, edge=0.1), 1.0)
                paint(oval(outward * 0.3, -0.68, 0.3, 0.02, edge=0.5), 1.0)

    paint(oval(0, -0.1, 0.1, 1.2, edge=0.4), 0.74)  # spine and mediastinum
    paint(oval(0.07, 0.33, heart * rng.uniform(0.96, 1.04), 0.14 + heart / 2, edge=0.15), DENSE)
    image = image * rng.uniform(0.95, 1.05) + rng.normal(0, 0.02, image.shape)
    return Image.fromarray((255 * image.clip(0, 1)).astype(np.uint8))
