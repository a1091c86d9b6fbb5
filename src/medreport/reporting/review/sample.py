"""Draws a seeded sample of two runs' reports into a page that does not say which is whose."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medreport.data.burned_in import BURNED_IN, shareable_picture
from medreport.data.images import ImageError
from medreport.data.languages import is_in_another_script
from medreport.data.public_data import recognise
from medreport.data.sentences import split_sentences
from medreport.data.studies import read_studies
from medreport.data.views import reading_order
from medreport.data.vocabulary_builder import tokenise
from medreport.errors import MedreportError
from medreport.files import atomic_write, digest, write_text
from medreport.metrics.evaluation.predictions import check_same_ids, read_predictions
from medreport.privacy import ignore_in_git
from medreport.progress import progress
from medreport.reporting.offline.document import render_html, thumbnail_uri
from medreport.reporting.review.key import FORMAT, KEY_FILE, ReviewCase, ReviewKey, write_key

log = logging.getLogger(__name__)

PAGE_FILE = "review.html"
_MAX_VIEWS = 4


def draw_review(
    a: Path,
    b: Path,
    out: Path,
    *,
    studies: Path | None = None,
    cases: int = 100,
    seed: int = 0,
    image_size: int = 768,
) -> ReviewKey:
    """Makes the folder `out` with a review's page and its key, and returns the key.

    `a` and `b` are predictions files. `studies` is their studies table, by default the one above `a`.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise MedreportError(
            f"{out} already exists, and ratings are useless without their key. Name a new folder with --out."
        )
    run_a, run_b = _read_runs(a, b)
    table = _read_studies_of(run_a, studies or _find_studies_table(a))
    if cases > len(table):
        log.warning("The runs cover only %d studies, so the review has that many cases.", len(table))
    # The sample depends on the ids alone, so that several pairs of runs are judged on the same studies.
    # Its hash is not the report page's, whose cases show each report under its author's name.
    sample = sorted(table.index, key=lambda study: digest(["review", seed, study]))[:cases]
    sides = _draw_sides(run_a, run_b, len(sample), seed)

    page_cases, key_cases = [], []
    for study, a_first in zip(progress(sample, "Drawing", "cases"), sides, strict=True):
        runs = (run_a, run_b) if a_first else (run_b, run_a)
        reports = [_normalise_style(run.at[study, "prediction"]) for run in runs]
        images = _embed_images(table.loc[study], image_size, a, run_a.at[study, "file row"])
        page_cases.append({"images": images, "references": run_a.at[study, "reference"], "reports": reports})
        normal = table.at[study, "normal"]
        key_cases.append(
            ReviewCase(study, None if pd.isna(normal) else bool(normal), "1" if a_first else "2")
        )
    if identical := sum(case["reports"][0] == case["reports"][1] for case in page_cases):
        log.info("In %d of the %d cases both runs wrote the same report.", identical, len(page_cases))

    synthetic = recognise(table.rename_axis("id").reset_index()) == "demo"
    name_a, name_b = _name_runs(a, b)
    key = ReviewKey(digest(page_cases), name_a, name_b, seed, synthetic, tuple(key_cases))
    template = Path(__file__).with_name("page.html")
    page = render_html(template, cases=page_cases, review=key.review, format=FORMAT, synthetic=synthetic)
    with atomic_write(out) as folder:
        ignore_in_git(folder, "*")
        write_text(folder / PAGE_FILE, page)
        write_key(key, folder / KEY_FILE)
    return key


def _read_runs(a: Path, b: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Reads two predictions files by id. Raises unless they have the same references and other reports."""
    first, second = (read_predictions(path).set_index("id") for path in (a, b))
    check_same_ids(first["file row"].to_dict(), second["file row"].to_dict(), a, b)
    if list(first["prediction"].map(_normalise_style)) == list(second["prediction"].map(_normalise_style)):
        raise MedreportError(f"{a} and {b} hold the same reports. Name two different runs.")
    mismatches = sum(
        sorted(map(_normalise_style, references_a)) != sorted(map(_normalise_style, references_b))
        for references_a, references_b in zip(first["reference"], second["reference"], strict=True)
    )
    if mismatches:
        raise MedreportError(
            f"{a} and {b} have different references for {mismatches} studies. Both must hold the same ones."
        )
    return first, second


def _find_studies_table(predictions: Path) -> Path:
    """Returns the studies.parquet in the nearest folder above a predictions file."""
    for folder in predictions.absolute().parents:
        if (folder / "studies.parquet").is_file():
            return folder / "studies.parquet"
    raise MedreportError(
        f"No folder above {predictions} has a studies.parquet, which says where the images lie. "
        "Name one with --studies; `medreport ingest` writes it."
    )


def _read_studies_of(run: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Returns the rows of the studies table at `path` for the studies of a run, by id."""
    table = read_studies(path).set_index("id")
    if missing := len(run.index.difference(table.index)):
        raise MedreportError(
            f"{missing} of the {len(run)} predicted studies are not in {path}. "
            "Name their own studies table with --studies."
        )
    return table.loc[run.index]


def _draw_sides(run_a: pd.DataFrame, run_b: pd.DataFrame, count: int, seed: int) -> list[bool]:
    """Returns for each case whether run A's report comes first, as it does in half of them.

    The draw is salted with every prediction, so the seed alone does not give the key away. It ignores which
    run is called A, so naming them the other way round gives the same page.
    """
    salts = [int(digest(list(run["prediction"])), 16) for run in (run_a, run_b)]
    even = np.random.default_rng([seed, *sorted(salts)]).permutation(count) % 2 == 0
    return list(even == (salts[0] < salts[1]))


def _normalise_style(report: str) -> str:
    """Returns a report in sentence case and without commas, so that its style does not give its author away.

    A floor keeps the capitals and commas of a real report, which a trained model never generates.
    """
    if is_in_another_script(report):  # A model writes such text with its punctuation, as a floor does.
        return report
    return " ".join(split_sentences(" ".join(tokenise(report)).replace(" .", ".")))


def _embed_images(study: Any, size: int, file: Path, row: int) -> list[tuple[str, str]]:
    """Returns the view and the URI of each of a study's images. `file` and `row` name it in messages."""
    order = reading_order(study["views"])[:_MAX_VIEWS]
    try:
        pictures = [shareable_picture(Path(study["images"][index])) for index in order]
    except ImageError as error:  # Its message holds the path, which may name a patient.
        raise MedreportError(
            f"{file}, row {row}: an image of this study cannot be read ({error.reason}). "
            "Restore it, or run ingest again."
        ) from None
    if any(picture.left_out for picture in pictures):
        log.warning("%s, row %d: an image is left out of the review, since %s.", file, row, BURNED_IN)
    views = [study["views"][index] for index in order]
    return [(view, thumbnail_uri(picture.image, size)) for view, picture in zip(views, pictures, strict=True)]


def _name_runs(a: Path, b: Path) -> tuple[str, str]:
    """Names two runs by where their paths differ: `token_mixer` and `baseline`, or `jima/0` and `jima/1`."""
    parts_a, parts_b = a.absolute().parts, b.absolute().parts
    if len(parts_a) != len(parts_b):
        return a.as_posix(), b.as_posix()
    differing = [index for index in range(len(parts_a)) if parts_a[index] != parts_b[index]]
    start, end = differing[0], differing[-1] + 1
    if parts_a[start].isdigit():  # A seed alone says little, so the experiment's folder is kept too.
        start -= 1
    return "/".join(parts_a[start:end]), "/".join(parts_b[start:end])
