"""Writes the synthetic set as a user's data would lie: a table beside a folder of images."""

import csv
from pathlib import Path

import numpy as np
from tqdm import trange

from medreport.data.demo.findings import draw_findings
from medreport.data.demo.phantom import draw_phantom
from medreport.data.demo.wording import write_report
from medreport.files import replacing


def write_demo(out: Path, studies: int) -> None:
    """A study depends on its number alone, so a larger set begins with the smaller one."""
    with replacing(out) as folder:
        (folder / "images").mkdir(parents=True)
        with (folder / "reports.csv").open("w", encoding="utf-8", newline="") as stream:
            table = csv.writer(stream)
            table.writerow(["id", "patient", "image", "view", "report", "normal", "drawn"])
            for number in trange(studies, desc="Drawing synthetic studies", unit="study", disable=None):
                rng = np.random.default_rng(number)
                findings = draw_findings(rng)
                name, patient = f"synthetic{number:05}", f"phantom{number * 4 // 5:05}"
                draw_phantom(findings, rng).save(folder / "images" / f"{name}.png", compress_level=1)
                report, drawn = write_report(findings, rng), "; ".join(map(str, findings))
                table.writerow([name, patient, f"images/{name}.png", "frontal", report, not findings, drawn])
