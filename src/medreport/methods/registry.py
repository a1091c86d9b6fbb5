"""Finds a method by name: `token_mixer` is the class `TokenMixer` in `methods/token_mixer.py`."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from medreport.errors import MedreportError
from medreport.plugins import file_of, load_class
from medreport.settings import unknown

if TYPE_CHECKING:
    from medreport.methods.base import Method

_NOT_METHODS = ("base", "registry", "shared")


@cache
def method_names() -> tuple[str, ...]:
    """Returns the names of the built-in methods, without importing them."""
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return tuple(sorted(module.name for module in modules if module.name not in _NOT_METHODS))


def get_method(name: str) -> "type[Method]":
    """Returns the class of a built-in method, or of a user's `my_file.py:Name`."""
    from medreport.methods.base import Method  # It imports PyTorch, which listing the names does not need.

    if file_of(name):
        method = load_class(name)
    elif name in method_names():
        members = vars(importlib.import_module(f"medreport.methods.{name}"))
        classes = {key.lower(): value for key, value in members.items() if isinstance(value, type)}
        method = classes.get(name.replace("_", ""), object)
    else:
        raise unknown("method", name, [*method_names(), "my_file.py:Name"])
    if not issubclass(method, Method):
        raise MedreportError(f"{name} does not name a subclass of medreport.methods.base.Method.")
    return method
