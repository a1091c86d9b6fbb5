"""Loads a class from a user's own file, addressed as `my_file.py:Name`."""

import importlib.util
import sys
from pathlib import Path

from medreport.errors import MedreportError
from medreport.files import file_digest
from medreport.settings import unknown


def file_of(address: str) -> Path | None:
    """The file in `my_file.py:Name`, or None where the address is a built-in name."""
    file, _, _ = address.rpartition(":")
    return Path(file) if file.endswith(".py") else None


def load_class(address: str) -> type:
    file = file_of(address)
    if file is None:
        raise MedreportError(f"{address!r} is not of the form my_file.py:Name.")
    if not file.is_file():
        raise MedreportError(f"Cannot load {address}: there is no file {file}.")
    name = f"medreport_user_{file_digest(file)}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except Exception as error:
            del sys.modules[name]
            raise MedreportError(f"Cannot load {file}: {type(error).__name__}: {error}") from error
    classes = {key: value for key, value in vars(sys.modules[name]).items() if isinstance(value, type)}
    wanted = address.rpartition(":")[2]
    if wanted not in classes:
        raise unknown(f"class in {file}:", wanted, (k for k, v in classes.items() if v.__module__ == name))
    return classes[wanted]
