"""What MLflow loads and serves. A request holds the images themselves, never a path or an address."""

import base64
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from medreport.data.context import PRIOR_IMAGE
from medreport.data.images import load_image, view_position
from medreport.data.readers.base import view_of
from medreport.data.studies import contexts
from medreport.errors import MedreportError
from medreport.inference.prose import NOTICE, UNFAMILIAR
from medreport.inference.study import checked_views
from medreport.inference.writer import Writer

MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGES = 32  # in one request


class _Served:
    def __init__(self, folder: Path) -> None:
        self._writer = Writer(folder)
        self._lock = threading.Lock()  # requests arrive in threads, and each may decode a large picture

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        rows = model_input.to_dict("records")
        try:
            known = contexts(model_input, self._writer.context)
            count = sum(len(_items(row["images"])) for row in rows)
            count += sum(bool(each.get(PRIOR_IMAGE)) for each in known)
            if not 0 < count <= MAX_IMAGES:
                raise MedreportError(f"A request must hold 1 to {MAX_IMAGES} images, not {count}.")
            with self._lock:
                studies = [self._study(row, number) for number, row in enumerate(rows, 1)]
                priors = [self._with_prior(each, number) for number, each in enumerate(known, 1)]
                reports = self._writer.write([list(study.values()) for study in studies], priors)
        except MedreportError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None  # status 400
        problems = [
            "; ".join(f"image {list(study)[place] + 1}: {UNFAMILIAR}" for place in report.unfamiliar)
            for study, report in zip(studies, reports, strict=True)
        ]
        return pd.DataFrame(reports, columns=["report", "cut_off"]).assign(notice=NOTICE, problem=problems)

    def _study(self, row: dict[Any, Any], number: int) -> dict[int, np.ndarray]:
        """The pixels of the images that the model reads, by their places."""
        images, views = _items(row["images"]), [view or "" for view in _items(row.get("views"))]
        if not images:
            raise MedreportError(f"Study {number} has no image.")
        names = [f"image {place} of study {number}" for place in range(1, len(images) + 1)]
        files = {name: _decoded(name, text) for name, text in zip(names, images, strict=True)}
        pixels = [self._writer.pixels(load_image(*file)) for file in files.items()]
        known = checked_views(views, len(images)) or [view_of(view_position(f)) for f in files.values()]
        return {place: pixels[place] for place in self._writer.chosen(known)}

    def _with_prior(self, known: dict[str, Any], number: int) -> dict[str, Any]:
        if not (text := known.get(PRIOR_IMAGE)):
            return known
        name = f"the prior image of study {number}"
        return known | {PRIOR_IMAGE: self._writer.picture(load_image(name, _decoded(name, text)))}


def _items(cell: Any) -> list[Any]:
    return list(cell) if isinstance(cell, list | np.ndarray) else []


def _decoded(name: str, text: str | None) -> bytes:
    try:
        content = base64.b64decode("".join((text or "").split()), validate=True)
    except ValueError:
        raise MedreportError(
            f"Cannot use {name}: it is not base64. Send the file's content, since no path or address is read."
        ) from None
    if len(content) > MAX_IMAGE_BYTES:
        raise MedreportError(f"Cannot use {name}: it is larger than {MAX_IMAGE_BYTES >> 20} MB, the limit.")
    return content


def _load_pyfunc(data_path: str) -> _Served:
    """MLflow calls this by name."""
    return _Served(Path(data_path))
