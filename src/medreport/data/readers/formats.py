"""Recognises a data set's format from its content, and reads it."""

from pathlib import Path

from medreport.data.archives import is_archive, unpack
from medreport.data.readers import bladder, iu_kaggle, iu_openi, mimic, r2gen, table
from medreport.data.readers.base import Reading, levels
from medreport.data.source import Source
from medreport.errors import MedreportError

# In order of precedence among the files of one folder. Any table is a user's own, so it comes last.
_READERS = {
    "iu_kaggle": iu_kaggle,
    "iu_openi": iu_openi,
    "mimic": mimic,
    "r2gen": r2gen,
    "bladder": bladder,
    "table": table,
}


def read_source(source: Source, unpacked: Path) -> tuple[str, Reading]:
    """The format's name and what its reader found. Archives unpack under `unpacked`."""
    assert source.path is not None
    path = Path(source.path)
    if is_archive(path) and not iu_openi.locate([path]):
        path = unpack(path, unpacked)
    named = "table" if source.format == "auto" and source.columns else source.format
    readers = _READERS if named == "auto" else {named: _READERS[named]}
    # The split file is passed over at first, but it may be the data set's own table as well.
    for ignored in [Path(source.split_file), None] if source.split_file else [None]:
        for files in levels(path):
            files = [f for f in files if not (ignored and f.name == ignored.name and f.samefile(ignored))]
            for name, reader in readers.items():
                if found := reader.locate(files):
                    return name, reader.read(found, source)
    if path.is_file() and "table" in readers:
        return "table", table.read(path, source)
    wanted = "a table of reports, IU X-Ray, MIMIC-CXR, R2Gen's annotation or the bladder set"
    raise MedreportError(
        f"{source.path} does not hold {wanted if named == 'auto' else f'the format {named}'}. "
        "Give the folder with the reports; if the images lie elsewhere, name them with `images`."
    )
