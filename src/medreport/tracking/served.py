"""The model that MLflow loads and serves. A request holds the images themselves, never a path or a URL.

Every stored MLflow model names this module as its loader, so it must not move.
"""

import base64
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from medreport.data.context import PRIOR_IMAGE
from medreport.data.images import load_image
from medreport.data.studies import study_contexts
from medreport.errors import MedreportError
from medreport.inference.generator import ReportGenerator, Withheld
from medreport.inference.study import NotOneStudyError, PreparedStudy, resolve_views
from medreport.methods.base import Report
from medreport.notices import NOTICE, UNFAMILIAR
from medreport.trust import allow_code

MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGES = 32  # This is the limit for one request.


class _ServedModel:
    """A model folder behind MLflow's `pyfunc` interface."""

    def __init__(self, folder: Path) -> None:
        self._generator = ReportGenerator(folder)
        self._lock = threading.Lock()  # Requests arrive in threads, and each may decode a large image.

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Returns a row with a report for each study of the request. A bad request gets the status 400."""
        rows = model_input.to_dict("records")
        try:
            contexts = study_contexts(model_input, self._generator.context)
            count = sum(len(_as_list(row["images"])) for row in rows)
            count += sum(bool(context.get(PRIOR_IMAGE)) for context in contexts)
            if not 0 < count <= MAX_IMAGES:
                raise MedreportError(f"A request must hold 1 to {MAX_IMAGES} images, not {count}.")
            with self._lock:
                numbered = enumerate(zip(rows, contexts, strict=True), 1)
                studies = [self._read_study(row, context, number) for number, (row, context) in numbered]
                reports = self._generator.generate_batch(studies)
        except MedreportError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None  # status 400
        return pd.DataFrame(list(map(_response_row, studies, reports)))

    def _read_study(self, row: dict[Any, Any], context: dict[str, Any], number: int) -> PreparedStudy:
        """Decodes and checks the images of the request's study `number`. Only those to be read are kept."""
        encoded_images = _as_list(row["images"])
        views = [view or "" for view in _as_list(row.get("views"))]
        force = row.get("force") is True
        if not encoded_images:
            raise MedreportError(f"Study {number} has no image.")
        images = []
        for position, text in enumerate(encoded_images, 1):
            name = f"image {position} of study {number}"
            images.append(self._generator.read_image(_decode_base64(name, text), name))
        prior = None
        if text := context.get(PRIOR_IMAGE):
            name = f"the prior image of study {number}"
            prior = _decode_base64(name, text)
            context = context | {PRIOR_IMAGE: self._generator.resize(load_image(name, prior))}
        try:
            found_views = resolve_views(images, views, prior=prior, force=force)
        except NotOneStudyError as error:
            raise MedreportError(f"Study {number}: {error}") from None
        chosen = [
            images[index]._replace(name=f"image {index + 1}")
            for index in self._generator.arrange(images, found_views, keep_order=any(views)).read
        ]
        return PreparedStudy(chosen, context, force)


def _response_row(study: PreparedStudy, report: Report | Withheld) -> dict[str, Any]:
    """Returns the response for one study: its report, its findings, and any problem with its images."""
    if isinstance(report, Withheld):
        return {"report": "", "cut_off": False, "notice": NOTICE, "problem": report.problem, "findings": {}}
    problem = "; ".join(f"{study.images[index].name}: {UNFAMILIAR}" for index in report.unfamiliar)
    row = {"report": report.text, "cut_off": report.cut_off, "notice": NOTICE, "problem": problem}
    return row | {"findings": dict(report.findings)}


def _as_list(cell: Any) -> list[Any]:
    """Returns the list in a cell of the request, or an empty one if the cell is absent."""
    return list(cell) if isinstance(cell, list | np.ndarray) else []


def _decode_base64(name: str, text: str | None) -> bytes:
    """Returns the bytes of an image in the request. `name` names it in an error."""
    try:
        content = base64.b64decode("".join((text or "").split()), validate=True)
    except ValueError:
        raise MedreportError(
            f"Cannot use {name}: it is not base64. Send the file's content, since no path or address is read."
        ) from None
    if len(content) > MAX_IMAGE_BYTES:
        raise MedreportError(f"Cannot use {name}: it is larger than {MAX_IMAGE_BYTES >> 20} MB, the limit.")
    return content


def _load_pyfunc(data_path: str) -> _ServedModel:
    """Loads the model folder at `data_path`. MLflow calls this function by name."""
    allow_code(Path(data_path))  # MLflow already runs the package's own code.
    return _ServedModel(Path(data_path))
