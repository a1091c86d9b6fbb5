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
        if suffix == ".py":  # as code again, since `ast.dump` changes with Python's version
            return digest(ast.unparse(_WithoutDocstrings().visit(ast.parse(content))))
        if suffix == ".toml":
            return digest(repr(tomllib.loads(content.decode())))
    return digest(content.replace(b"\r\n", b"\n").hex())


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node
