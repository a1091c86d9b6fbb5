"""Fingerprints a file by what it does, so that comments, docstrings and layout rerun nothing."""

import ast
import tomllib
from contextlib import suppress
from functools import cache
from pathlib import Path

from medreport.files import digest, file_digest

_TEXT = (".py", ".toml", ".csv", ".css", ".html", ".js")  # git may change their line ends


def content_digest(file: Path) -> str:
    """A link is read as what it leads to."""
    suffix = file.resolve().suffix
    return _text_digest(suffix, file.read_bytes()) if suffix in _TEXT else file_digest(file)


@cache
def _text_digest(suffix: str, content: bytes) -> str:
    with suppress(SyntaxError, ValueError):  # whoever loads a broken file says so
        if suffix == ".py":
            return digest(_tree(ast.parse(content)))
        if suffix == ".toml":
            return digest(repr(tomllib.loads(content.decode())))
    return digest(content.replace(b"\r\n", b"\n").hex())


def _tree(node: object) -> object:
    """Alike in every version of Python, as `ast.dump` and `ast.unparse` are not: they add empty parts."""
    if isinstance(node, list):
        return [_tree(item) for item in node if not (isinstance(item, ast.Expr) and _is_text(item.value))]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return {"f": [_tree(part) for part in node.values if not _is_text(part) or vars(part)["value"]]}
    if isinstance(node, ast.AST):
        return {
            type(node).__name__: {name: tree for name, part in ast.iter_fields(node) if (tree := _tree(part))}
        }
    return node


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)
