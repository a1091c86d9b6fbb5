"""Takes the files out of a request, and finds the studies among those of a folder."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from starlette.datastructures import FormData, UploadFile

from medreport.errors import MedreportError
from medreport.inference.study_finder import find_studies

# These two limits apply to one request, and so to a dropped folder.
MAX_FILES = 200
MAX_BYTES = 2 * 2**30
TOO_MUCH = (
    f"The page takes up to {MAX_FILES} files and {MAX_BYTES >> 30} GB at a time. "
    "For more, give `medreport generate` the folder."
)


class Upload(NamedTuple):
    """A file that the browser sent. It is gone once its request has been answered."""

    name: str  # For a file of a folder, this is its path from that folder's parent.
    stream: BinaryIO


def uploads_of(form: FormData) -> list[Upload]:
    """Returns a form's files. Their names come in a field of their own, which browsers do not alter."""
    names = [name for name in form.getlist("name") if isinstance(name, str)]
    files = [file for file in form.getlist("file") if isinstance(file, UploadFile)]
    if not files or len(names) != len(files):
        raise MedreportError("The request must hold at least one file, and a name for each.")
    return [Upload(name, file.file) for name, file in zip(names, files, strict=True)]


def group_into_studies(uploads: Sequence[Upload]) -> dict[str, list[int]]:
    """Returns the indices of each study's files, by the study's name, as `medreport generate` groups them."""
    with tempfile.TemporaryDirectory(prefix="medreport-") as folder:
        root = Path(folder).resolve()
        index_of = {_save(upload, root): index for index, upload in enumerate(uploads)}
        try:
            studies = find_studies(root)
        except MedreportError:  # Its message would name the temporary folder.
            raise MedreportError("The folder holds no images.") from None
    return {study.id: [index_of[image] for image in study.images] for study in studies}


def _save(upload: Upload, root: Path) -> Path:
    """Writes an upload under `root`, at the path that its name gives, and returns that path."""
    try:
        path = (root / upload.name).resolve()
        if not path.is_relative_to(root):
            raise ValueError("its name leads out of its folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            shutil.copyfileobj(upload.stream, file)
    except (OSError, ValueError) as error:
        raise MedreportError(f"Cannot use {upload.name}: {getattr(error, 'strerror', error)}.") from None
    return path
