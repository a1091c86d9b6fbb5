"""Draws a synthetic data set with MIMIC-CXR-JPG's layout and counts. It holds nothing of MIMIC-CXR.

    python benchmarks/synthetic_mimic.py FOLDER [--fraction 0.1]

The images are the demo's phantoms at 64 pixels, each with its own noise. A report describes its phantom, and
goes on in made-up words, which bring it to MIMIC-CXR's length and the vocabulary to MIMIC-CXR's size.
"""

import argparse
import csv
import gzip
import itertools
import random
import zipfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from medreport.data import demo
from medreport.data.vocabulary import split_words
from medreport.files import atomic_write

IMAGES, STUDIES, PATIENTS, WORDS = 377_110, 227_835, 65_379, 13_876
SIDE = 64
HEADERS = {
    "split": ["dicom_id", "study_id", "subject_id", "split"],
    "metadata": ["dicom_id", "subject_id", "study_id", "ViewPosition", "StudyDate", "StudyTime"],
}
REAL_WORDS = {word for sentence in demo.all_sentences() for word in split_words(sentence)}
SYLLABLES = [consonant + vowel for consonant in "bdklmnprvz" for vowel in "aeiou"]
MADE_UP = ["".join(parts) for parts in itertools.product(SYLLABLES, repeat=3)][: WORDS - len(REAL_WORDS)]
ZIPF = list(itertools.accumulate(rank**-1.3 for rank in range(1, len(MADE_UP) + 1)))


def write_synthetic_mimic(out: Path, fraction: float) -> None:
    """Writes this share of MIMIC-CXR's studies to the new folder `out`."""
    images, studies, patients = (round(count * fraction) for count in (IMAGES, STUDIES, PATIENTS))
    rng, text_rng = np.random.default_rng(0), random.Random(0)
    with atomic_write(out) as folder, ExitStack() as stack:
        folder.mkdir()
        reports = stack.enter_context(zipfile.ZipFile(folder / "mimic-cxr-reports.zip", "w"))
        tables = {}
        for name, header in HEADERS.items():
            stream = stack.enter_context(gzip.open(folder / f"mimic-cxr-2.0.0-{name}.csv.gz", "wt", 1))
            tables[name] = csv.writer(stream)
            tables[name].writerow(header)

        for number in range(studies):
            person = number * patients // studies
            subject, study = 10_000_000 + person * (9_999_999 // patients), 50_000_000 + number
            # The official split holds out 0.8% of the studies for validation, and 1.4% for testing.
            split = "validate" if person % 500 < 4 else "test" if person % 500 < 11 else "train"
            place = f"files/p{str(subject)[:2]}/p{subject}/s{study}"
            (folder / place).mkdir(parents=True)
            findings = demo.sample_findings(rng)
            reports.writestr(f"{place}.txt", _report(demo.compose_report(findings, rng), number, text_rng))

            count = (number + 1) * images // studies - number * images // studies
            for view in ("PA", "LATERAL")[:count]:
                name = "-".join(f"{text_rng.getrandbits(32):08x}" for _ in range(5))
                pixels = _phantom(tuple(findings)) + rng.integers(-8, 9, (SIDE, SIDE))
                pixels = pixels if view == "PA" else pixels.T
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / place / f"{name}.jpg")
                tables["split"].writerow([name, study, subject, split])
                tables["metadata"].writerow([name, subject, study, view, 21500101 + number % 28, "120000.0"])


@cache
def _phantom(findings: tuple[demo.Finding, ...]) -> np.ndarray:
    return np.asarray(demo.draw_phantom(list(findings), np.random.default_rng(0)).resize((SIDE, SIDE)))


def _report(description: str, number: int, rng: random.Random) -> str:
    """Returns a report file's text. The made-up words take turns to open it, so that none is too rare."""
    sentences = [rng.choices(MADE_UP, cum_weights=ZIPF, k=rng.randint(5, 13)) for _ in range(3)]
    sentences[0][0] = MADE_UP[number % len(MADE_UP)]
    made_up = "\n ".join(f"{' '.join(words).capitalize()}." for words in sentences)
    return (
        f"{'FINAL REPORT':>45}\n INDICATION:  ___ with cough.\n \n COMPARISON:  ___.\n \n"
        f" FINDINGS:\n \n {description}\n {made_up}\n \n IMPRESSION:\n \n As above.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fraction", type=float, default=1.0)
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists. Name a new folder.")
    write_synthetic_mimic(arguments.folder, arguments.fraction)


if __name__ == "__main__":
    main()
