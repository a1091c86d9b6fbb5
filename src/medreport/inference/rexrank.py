"""Answers a ReXrank input file with the same JSON object, with `model_prediction` added to every record."""

import json
import logging
import re
import time
from pathlib import Path
from typing import Any

from medreport.data.context import source_columns
from medreport.data.readers.table_columns import first_indication
from medreport.data.tables import decode_text, read_bytes
from medreport.errors import MedreportError
from medreport.files import digest
from medreport.inference.batch_generation import BATCH_SIZE, generate_results
from medreport.inference.generator import ReportGenerator
from medreport.inference.study import StudyFiles
from medreport.privacy import write_private_text
from medreport.progress import progress
from medreport.training.model_folder import model_digest

ANSWER_KEY = "model_prediction"
_SAVE_SECONDS = 30
_INDICATION = re.compile(r"Indication:(.*?)(?:Comparison:|</context>|$)", re.DOTALL)

Record = dict[str, Any]

log = logging.getLogger(__name__)


def answer(
    model: Path,
    source: Path,
    out: Path,
    root: Path,
    device: str = "auto",
    *,
    strategy: str | None = None,
    force: bool = False,
) -> int:
    """Saves the model's report for each record of `source` in `out`, and returns how many got no report.

    The records' image paths are relative to `root`. A stopped run resumes from the answers in `out`.
    """
    records = _read_records(source)
    if out.exists() and out.samefile(source):
        raise MedreportError(f"The answers would overwrite {source}. Choose another name.")
    studies = {name: _record_to_study(name, record, root, source) for name, record in records.items()}
    paths = [path for study in studies.values() for path in study.images]
    if not any(path.is_file() for path in paths):
        raise MedreportError(f"None of the images is under {root}. The first should be {paths[0]}.")
    generator = ReportGenerator(model, device, strategy=strategy)
    if unavailable := set(source_columns(generator.context)) - {"indication"}:
        log.warning("ReXrank gives no %s, so the model goes without.", " or ".join(sorted(unavailable)))
    answers = _resume_answers(out, records, digest([model_digest(model), generator.search.in_use()]))
    if answers:
        log.info("%s has %d of the %d answers already.", out, len(answers), len(records))

    pending = [study for study in studies.values() if study.id not in answers]
    if "indication" in generator.context:
        pending = [
            study._replace(context={"indication": _extract_indication(records[study.id])})
            for study in pending
        ]
    record_numbers = {name: number for number, name in enumerate(records, 1)}
    last_saved = time.monotonic()
    try:
        for first in progress(range(0, len(pending), BATCH_SIZE), "Generating", "batches"):
            for result in generate_results(generator, pending[first : first + BATCH_SIZE], force=force):
                answers[result.id] = result.report or ""
                if result.problem:
                    _log_problem(record_numbers[result.id], studies[result.id], result.problem)
            if time.monotonic() - last_saved > _SAVE_SECONDS:
                _save_answers(out, records, answers)
                last_saved = time.monotonic()
    finally:
        _save_answers(out, records, answers)
    return sum(not text for text in answers.values())


def _read_records(path: Path) -> dict[str, Record]:
    """Returns a ReXrank file's records by study id."""
    try:
        records = json.loads(decode_text(read_bytes(path), str(path)))
    except ValueError as error:
        raise MedreportError(f"{path} is not valid JSON: {error}.") from None
    is_object = isinstance(records, dict) and len(records) > 0
    if not is_object or not all(isinstance(record, dict) for record in records.values()):
        raise MedreportError(f"{path} is no ReXrank file, which is one object of a record for each study.")
    return records


def _record_to_study(name: str, record: Record, root: Path, source: Path) -> StudyFiles:
    """Returns a record's study. Its key image counts as the frontal one.

    The list `frontal_lateral` is not read, since it does not match the paths.
    """
    other_paths = record.get("image_path")
    if not isinstance(other_paths, list):
        other_paths = [other_paths]
    texts = [text for text in (record.get("key_image_path"), *other_paths) if text and isinstance(text, str)]
    paths = list(dict.fromkeys(root / text.lstrip("/") for text in texts))
    if not paths:
        raise MedreportError(f"{source}: the record {name} has no key_image_path or image_path.")
    return StudyFiles(name, paths, views=["frontal"] + [""] * (len(paths) - 1), listed=True)


def _extract_indication(record: Record) -> str:
    """Returns the indication in a record's `context`. No other text of a record ever reaches a model."""
    match = _INDICATION.search(str(record.get("context")))
    if not match:
        return ""
    return first_indication(re.sub(r"\bnan\b\.?", "", match[1]).strip())


def _resume_answers(out: Path, records: dict[str, Record], model_id: str) -> dict[str, str]:
    """Returns the answers that `out` already holds, and notes in a file beside it which model answers.

    Raises `MedreportError` if `out` holds anything else, since two models' answers must never be mixed.
    """
    id_file = out.with_name(f"{out.name}.model")
    saved = {}
    if out.exists() and read_bytes(out).strip() not in (b"", b"{}"):
        saved = _read_records(out)
        if not all(_is_answer_to(record, records.get(name)) for name, record in saved.items()):
            raise MedreportError(
                f"{out} holds something other than answers to these studies. Choose another name."
            )
        if id_file.is_file() and id_file.read_text() != model_id:
            raise MedreportError(
                f"Another model, or another search, wrote {out}. Delete it or choose another name."
            )
        if not id_file.is_file() and any(record[ANSWER_KEY] for record in saved.values()):
            raise MedreportError(
                f"Nothing says which model wrote {out}, since {id_file.name} is gone. "
                "Delete it or choose another name."
            )
    write_private_text(id_file, model_id)
    return {name: record[ANSWER_KEY] for name, record in saved.items() if record[ANSWER_KEY]}


def _is_answer_to(saved: Record, record: Record | None) -> bool:
    """Returns whether a saved record has the answer's key, and names the same images as an input record."""
    if record is None or ANSWER_KEY not in saved:
        return False
    return all(saved[key] == record.get(key) for key in saved.keys() & {"key_image_path", "image_path"})


def _save_answers(out: Path, records: dict[str, Record], answers: dict[str, str]) -> None:
    """Saves every record with its answer, which is empty where there is none yet."""
    answered = {name: record | {ANSWER_KEY: answers.get(name, "")} for name, record in records.items()}
    write_private_text(out, json.dumps(answered, indent=4) + "\n")


def _log_problem(record_number: int, study: StudyFiles, problem: str) -> None:
    """Logs a problem, naming the record and its images by number, since their paths hold patients' ids."""
    for number, path in enumerate(study.images, 1):
        problem = problem.replace(f"{path}: ", f"image {number}: ")
    log.warning("Record %d: %s.", record_number, problem)
