"""Loads a user's class or function, addressed as `my_file.py:Name`, with the user's files that it imports.

Those files decide what a method, a metric or a labeller does, as the addressed file does. So they are
watched, fingerprinted and saved with it. Installed libraries are not.
"""

import builtins
import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from medreport.errors import MedreportError
from medreport.files import digest
from medreport.fingerprint import content_digest, imported_names
from medreport.migrations.imports import missing_import_advice, update_imports
from medreport.settings import unknown

SAVED_METHOD = "method.py"
_SAVED_PREFIX = "imports."  # A model folder holds `parts/layers.py` as `imports.parts.layers.py`.
SAVED_IMPORTS = f"{_SAVED_PREFIX}*.py"
_MAIN = "__main__"  # The addressed file has this name in its package, where no import can collide with it.


def file_of(address: str) -> Path | None:
    """Returns the file in `my_file.py:Name`, or None if the address is a built-in name."""
    file, _, _ = address.rpartition(":")
    return Path(file) if file.endswith(".py") else None


def load_function(address: str) -> Callable[..., Any]:
    """Imports the file in `my_file.py:name`, and returns the function."""
    file, module = _load_module(address)
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    wanted = address.rpartition(":")[2]
    if wanted not in functions:
        raise unknown(f"function in {file}:", wanted, functions)
    return functions[wanted]


def load_class(address: str) -> type:
    """Imports the file in `my_file.py:Name`, and returns the class."""
    file, module = _load_module(address)
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    wanted = address.rpartition(":")[2]
    if wanted not in classes:
        defined = (key for key, value in classes.items() if value.__module__ == module.__name__)
        raise unknown(f"class in {file}:", wanted, defined)
    return classes[wanted]


def user_source(cls: type) -> bytes | None:
    """Returns the code of the user's file that defined `cls`, as it was loaded. Other classes have none."""
    spec = sys.modules[cls.__module__].__spec__
    return spec.loader_state if spec and isinstance(spec.loader, _UserPackage) else None


def save_code(file: Path, cls: type, folder: Path) -> None:
    """Writes a method's file and its own imports into a model folder.

    They are written as they were when the model's class `cls` was loaded, even if they were edited since.
    """
    loaded = getattr(sys.modules[cls.__module__], "__loader__", None)
    package = loaded if isinstance(loaded, _UserPackage) else _UserPackage(file)
    for name, source in package.sources.items():
        (folder / (SAVED_METHOD if name == _MAIN else f"{_SAVED_PREFIX}{name}.py")).write_bytes(source)


def own_imports(file: Path) -> dict[str, Path]:
    """Returns the user's files that `file` imports, by module name. A package is named `NAME.__init__`."""
    if file.name == SAVED_METHOD and (saved := sorted(file.parent.glob(SAVED_IMPORTS))):
        return {path.stem.removeprefix(_SAVED_PREFIX): path for path in saved}
    folders, found = _search_folders(file), dict[str, Path]()
    pending = [(file, "")]
    while pending:
        importer, package = pending.pop()
        for name in imported_names(importer, package):
            for module, source in _imported_files(name, folders):
                if module not in found:
                    found[module] = source
                    pending.append((source, module.rpartition(".")[0]))
    return dict(sorted(found.items()))


def user_code_digest(file: Path) -> str:
    """Fingerprints what `file` does, with the user's files that it imports."""
    if imports := own_imports(file):
        return digest([content_digest(file), {name: content_digest(path) for name, path in imports.items()}])
    return content_digest(file)


def _load_module(address: str) -> tuple[Path, ModuleType]:
    """Imports the file in `my_file.py:Name`, and returns its path and its module."""
    file = file_of(address)
    if file is None:
        raise MedreportError(f"{address!r} is not of the form my_file.py:Name.")
    if not file.is_file():
        raise MedreportError(f"Cannot load {address}: there is no file {file}.")
    try:
        return file, _UserPackage(file).load()
    except Exception as error:
        raise MedreportError(f"Cannot load {file}: {type(error).__name__}: {error}") from error


def _search_folders(file: Path) -> list[Path]:
    """Returns the file's folder, the project's, and the folders of `sys.path` that lie inside the project."""
    folder = file.resolve().parent
    project = Path.cwd() if Path("params.yaml").is_file() else folder
    on_path = [Path(entry).resolve() for entry in sys.path]
    inside = [path for path in on_path if path.is_relative_to(project) and "site-packages" not in path.parts]
    return list(dict.fromkeys([folder, project, *inside]))


def _imported_files(name: str, folders: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yields each of the user's files that importing the dotted `name` runs: its packages, then itself."""
    parts = name.split(".")
    if parts[0] in sys.stdlib_module_names or parts[0] in ("", "medreport"):
        return
    if parts[-1] == "*":  # A package's `__all__` may name any of its modules.
        for folder in folders:
            for file in folder.joinpath(*parts[:-1]).glob("*.py"):
                yield from _imported_files(".".join([*parts[:-1], file.stem]), folders)
        return
    for length in range(1, len(parts) + 1):
        for module in ([*parts[:length], "__init__"], parts[:length]):
            candidates = (folder.joinpath(*module).with_suffix(".py") for folder in folders)
            source = next(filter(Path.is_file, candidates), None)
            if source and parts[0] not in _installed_packages():
                yield ".".join(module), source
                break


@cache
def _installed_packages() -> frozenset[str]:
    """Returns the top-level names of all installed packages."""
    return frozenset(importlib.metadata.packages_distributions())


def _import_from_medreport(name: str, fromlist: Sequence[str]) -> ModuleType:
    """Imports a module of medreport for the user's code, and says where a name has gone if that fails."""
    try:
        module = __import__(name, fromlist=fromlist)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("medreport."):
            raise
        raise ImportError(f"There is no module {name}. {missing_import_advice(name, fromlist)}") from None
    if missing := [member for member in fromlist if member != "*" and not hasattr(module, member)]:
        raise ImportError(f"{name} has no {', '.join(missing)}. {missing_import_advice(name, missing)}")
    return module


class _UserPackage(Loader):
    """Imports a user's files as one package that is named by their content.

    Two models may each hold another version of `helpers.py`, and one process loads both. So an import of
    such a file is led into the model's own package, and never to a shared entry of `sys.modules`.
    """

    def __init__(self, main: Path) -> None:
        files = {**own_imports(main), _MAIN: main}
        # The files are read now, since an import inside a function may run after they have been edited.
        self.sources = {name: file.read_bytes() for name, file in files.items()}
        if main.name == SAVED_METHOD:  # An earlier release may have stored it.
            self.sources = {name: update_imports(source) for name, source in self.sources.items()}
        self.name = f"medreport_user_{digest({name: code.hex() for name, code in self.sources.items()})}"
        self.files = {f"{self.name}.{name}": file.absolute() for name, file in files.items()}
        self.top_names = {name.partition(".")[0] for name in files}

    def load(self) -> ModuleType:
        """Imports the addressed file, and returns it as a module."""
        if self.name not in sys.modules:
            sys.meta_path.insert(0, self)
        return importlib.import_module(f"{self.name}.{_MAIN}")

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Tells Python's import system about a module of this package."""
        is_package = any(module.startswith(f"{name}.") for module in self.files)
        if not is_package and name not in self.files:
            return None
        key = f"{name}.__init__" if is_package else name
        file, source = self.files.get(key), self.sources.get(key.partition(".")[2], b"")
        spec = ModuleSpec(
            name, self, origin=str(file) if file else None, loader_state=source, is_package=is_package
        )
        spec.has_location = file is not None
        if file and file.name == "__init__.py":  # Python finds its compiled modules there, as usual.
            spec.submodule_search_locations = [str(file.parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Runs one of the user's files, with `_import` in place of Python's own import."""
        spec = vars(module)["__spec__"]
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(spec.loader_state, spec.origin or spec.name, "exec"), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        """Serves every `import` statement of the user's files, also those inside a function."""
        top = name.partition(".")[0]
        if top == "medreport" and not level:
            return _import_from_medreport(name, fromlist or ())
        if level or top not in self.top_names:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self.name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{top}"]
