"""Makes the synthetic demo data set: chest phantoms, and reports of the findings that are drawn in them."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from medreport.files import atomic_write
from medreport.progress import progress

NORMAL_SHARE = 1 / 3
FREQUENCIES = {
    "cardiomegaly": 0.22,
    "effusion": 0.22,
    "consolidation": 0.15,
    "nodule": 0.11,
    "pneumothorax": 0.10,
    "atelectasis": 0.10,
    "pacemaker": 0.10,
}

SIZE = 128  # A phantom has this many pixels a side.
LUNG, TISSUE, DENSE = 0.18, 0.55, 0.82  # These are grey levels.

FINDING_SENTENCES = {
    "cardiomegaly": ["The heart is {degree}ly enlarged.", "There is {degree} cardiomegaly."],
    "effusion": [
        "There is a {size} {side} pleural effusion.",
        "A {size} pleural effusion layers on the {side}.",
    ],
    "consolidation": [
        "A {size} area of consolidation lies in the {side} mid lung.",
        "The {side} mid lung shows a {size} consolidation.",
    ],
    "nodule": [
        "A {size} nodule projects over the {side} upper lobe.",
        "The {side} upper lobe holds a {size} nodule.",
    ],
    "pneumothorax": [
        "A {size} {side} apical pneumothorax is present.",
        "There is a {size} {side} pneumothorax.",
    ],
    "atelectasis": [
        "A {size} band of atelectasis crosses the {side} base.",
        "There is {degree} {side} basal atelectasis.",
    ],
    "pacemaker": ["A pacemaker overlies the {side} chest wall.", "A {side} sided pacemaker is in place."],
}
NORMAL_HEART = ["The heart is normal in size.", "Heart size is not increased.", "There is no cardiomegaly."]
CLEAR_LUNGS = [
    "Both lungs are clear.",
    "The lungs show no consolidation.",
    "Neither lung shows any abnormality.",
]
NO_PLEURAL_FINDING = ["No {} is visible.", "There is no sign of {}.", "The film is negative for {}."]
REASONS = """
    cough fever dyspnoea screening wheeze fatigue trauma smoking surgery asthma palpitations syncope
    haemoptysis dizziness sepsis emigration employment insurance diving chills sweats anaemia hoarseness
    hiccups dysphagia nausea vertigo snoring obesity diabetes dialysis transplantation chemotherapy lupus
    arthritis sarcoidosis vasculitis pertussis measles influenza malaise cachexia clubbing cyanosis
    stridor orthopnoea tachycardia bradycardia hypertension hypoxia delirium seizures pancreatitis
    cirrhosis colitis psoriasis gout scurvy asbestosis silicosis welding mining farming quarrying travel
    enlistment
""".split()  # noqa: SIM905
REASON_SHARE = 0.2
REQUEST = "Requested for {}."
PLEURAL_NAMES = {"effusion": "pleural effusion", "pneumothorax": "pneumothorax"}
DEGREES = {"small": "mild", "large": "severe"}


class Finding(NamedTuple):
    """One abnormality, which is drawn in a phantom and described in its report."""

    kind: str
    side: str  # This is the patient's left or right, or "" for the heart.
    size: str  # This is "small" or "large", or "" for a pacemaker.

    def __str__(self) -> str:
        return " ".join(word for word in (self.size, self.side, self.kind) if word)


def write_demo(out: Path, studies: int) -> None:
    """Writes this many studies to the folder `out` as a user's data would lie: a table beside the images.

    A study depends on its number alone, so a larger set begins with the smaller one.
    """
    with atomic_write(out) as folder:
        (folder / "images").mkdir(parents=True)
        with (folder / "reports.csv").open("w", encoding="utf-8", newline="") as stream:
            table = csv.writer(stream)
            table.writerow(["id", "patient", "image", "view", "report", "normal", "drawn"])
            for number in progress(range(studies), "Drawing synthetic studies", "studies"):
                rng = np.random.default_rng(number)
                findings = sample_findings(rng)
                name = f"synthetic{number:05}"
                patient = f"phantom{number * 4 // 5:05}"  # One patient in four has two studies.
                draw_phantom(findings, rng).save(folder / "images" / f"{name}.png", compress_level=1)
                report = compose_report(findings, rng)
                drawn = "; ".join(map(str, findings))
                table.writerow([name, patient, f"images/{name}.png", "frontal", report, not findings, drawn])


def sample_findings(rng: np.random.Generator) -> list[Finding]:
    """Draws at random the findings of one study: none, or up to three of different kinds."""
    count = 0 if rng.random() < NORMAL_SHARE else rng.choice([1, 2, 3], p=[0.6, 0.3, 0.1])
    kinds = set(rng.choice(list(FREQUENCIES), count, replace=False, p=list(FREQUENCIES.values())))
    return [
        Finding(
            kind,
            "" if kind == "cardiomegaly" else str(rng.choice(["left", "right"])),
            "" if kind == "pacemaker" else str(rng.choice(["small", "large"])),
        )
        for kind in FREQUENCIES
        if kind in kinds
    ]


def draw_phantom(findings: list[Finding], rng: np.random.Generator) -> Image.Image:
    """Paints a frontal chest with these findings. As on a radiograph, the patient's left is on the right."""
    # Both axes run from -1 to 1; each patient stands a little differently.
    axis = np.linspace(-1, 1, SIZE)
    x, y = np.meshgrid(*(axis * rng.uniform(0.97, 1.03) + rng.uniform(-0.025, 0.025) for _ in "xy"))
    image = np.full((SIZE, SIZE), 0.03)

    def oval(cx: float, cy: float, rx: float, ry: float, edge: float = 0.06) -> np.ndarray:
        """Returns the mask of an ellipse with this centre and these radii, which fades out at its edge."""
        return np.clip((1 - np.hypot((x - cx) / rx, (y - cy) / ry)) / edge, 0, 1)

    def paint(mask: np.ndarray, value: float) -> None:
        image[:] += mask * (value - image)

    centres = {"right": -0.42, "left": 0.42}
    lungs = {
        side: oval(cx, 0.0, 0.33, 0.78) * (1 - oval(cx, 0.95, 0.5, 0.35)) for side, cx in centres.items()
    }
    paint(oval(0, 0.15, 0.92, 1.25), TISSUE)
    for lung in lungs.values():
        paint(lung, LUNG)
        image += lung * 0.05 * np.sin(24 * (y + 0.5 * x**2) + rng.uniform(0, 1))  # These are the ribs.

    heart_radius = 0.24
    for finding in findings:
        large = finding.size == "large"
        if finding.kind == "cardiomegaly":
            heart_radius = 0.45 if large else 0.35
            continue
        lung = lungs[finding.side]
        cx = centres[finding.side]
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

    paint(oval(0, -0.1, 0.1, 1.2, edge=0.4), 0.74)  # This is the spine and the mediastinum.
    paint(oval(0.07, 0.33, heart_radius * rng.uniform(0.96, 1.04), 0.14 + heart_radius / 2, edge=0.15), DENSE)
    image = image * rng.uniform(0.95, 1.05) + rng.normal(0, 0.02, image.shape)
    return Image.fromarray((255 * image.clip(0, 1)).astype(np.uint8))


def compose_report(findings: list[Finding], rng: np.random.Generator) -> str:
    """Returns a report of these findings, with varied wording, negations and a long tail of rare words."""

    def pick(options: Sequence[str], skew: float = 1.7) -> str:
        """Draws an option by Zipf's law, so that the first is the usual one."""
        weights = np.arange(1, len(options) + 1) ** -skew
        return options[rng.choice(len(options), p=weights / weights.sum())]

    def describe(*kinds: str) -> list[str]:
        return [
            pick(FINDING_SENTENCES[finding.kind]).format(
                side=finding.side, size=finding.size, degree=DEGREES.get(finding.size)
            )
            for finding in findings
            if finding.kind in kinds
        ]

    sentences = describe("cardiomegaly") or [pick(NORMAL_HEART)]
    sentences += describe("consolidation", "nodule", "atelectasis") or [pick(CLEAR_LUNGS)]
    sentences += describe("effusion", "pneumothorax")
    if absent := [
        name for kind, name in PLEURAL_NAMES.items() if all(finding.kind != kind for finding in findings)
    ]:
        sentences.append(pick(NO_PLEURAL_FINDING).format(" or ".join(absent)))
    sentences += describe("pacemaker")
    if rng.random() < REASON_SHARE:
        sentences.append(REQUEST.format(pick(REASONS, skew=0.7)))
    return " ".join(sentences)


def all_sentences() -> set[str]:
    """Returns every sentence that `compose_report` can write."""
    present = {
        wording.format(side=side, size=size, degree=degree)
        for wordings in FINDING_SENTENCES.values()
        for wording in wordings
        for side in ("left", "right")
        for size, degree in DEGREES.items()
    }
    names = [*PLEURAL_NAMES.values(), " or ".join(PLEURAL_NAMES.values())]
    absent = {wording.format(name) for wording in NO_PLEURAL_FINDING for name in names}
    return {*present, *absent, *NORMAL_HEART, *CLEAR_LUNGS, *map(REQUEST.format, REASONS)}
