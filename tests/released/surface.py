"""Lists the names, parameters, commands and flags that a program can rely on."""

import ast
import contextlib
import importlib
import inspect
import io
import logging
import re
from pathlib import Path
from typing import ParamSpec, TypeVar

import typer.main

import medreport

PACKAGE = Path(medreport.__file__).parent


def names():
    """{module: {name: parameters}}. A class's members are named `Class.member`."""
    found = {}
    for file in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        found[module] = {name: parameters(module, name) for name in _public(module, file)}
    return found


def _public(module, file):
    for name in _defined(ast.parse(file.read_bytes()).body):
        value = getattr(importlib.import_module(module), name)
        if not isinstance(value, logging.Logger | TypeVar | ParamSpec):
            yield name
        if inspect.isclass(value) and value.__module__ == module:
            fields = getattr(value, "__dataclass_fields__", getattr(value, "_fields", ()))
            yield from (f"{name}.{key}" for key in vars(value) if _is_public(key) and key not in fields)


def _defined(statements):
    for node in statements:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and _is_public(node.name):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                parts = getattr(target, "elts", [target])
                yield from (each.id for each in parts if isinstance(each, ast.Name) and _is_public(each.id))


def _is_public(name):
    return not name.startswith("_") or name == "__call__"


def signature(module, name):
    """As a caller sees it, without `self`. None for a constant or a property. Raises if the name is gone."""
    owner, _, member = name.rpartition(".")
    place = importlib.import_module(module)
    place = getattr(place, owner) if owner else place
    value = getattr(place, member)
    if owner and inspect.isfunction(inspect.getattr_static(place, member, None)):
        value = value.__get__(object())
    if callable(value) and (inspect.isroutine(value) or inspect.isclass(value)):
        with contextlib.suppress(ValueError):  # a built-in constructor has none
            return inspect.signature(value)
    return None


def parameters(module, name):
    """As in `(path, options=0, *, by=0)`, where 0 stands for any default."""
    if (found := signature(module, name)) is None:
        return None
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in found.parameters.values()
    ]
    return str(inspect.Signature(bare))


def commands():
    """{command: its arguments in order, its flags, and those of them that it requires}."""
    from medreport.bench.__main__ import main as bench
    from medreport.commands.main import app
    from pipeline.__main__ import app as flows

    found = dict(_commands("medreport", typer.main.get_command(app)))
    found |= _commands("python -m pipeline", typer.main.get_command(flows))
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        bench(["--help"])  # it parses its own arguments
    flags = re.findall(r"^  (--[\w-]+)( [A-Z]+\b)?", text.getvalue(), re.M)
    found["medreport bench"]["flags"] += [flag + "=" * bool(value) for flag, value in flags]
    return found


def _commands(name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]
    yield (
        name,
        {
            "arguments": ["many" if each.nargs < 0 else "one" for each in arguments],
            "flags": [f + "=" * (not o.is_flag) for o in options for f in (*o.opts, *o.secondary_opts)],
            "required": [f"argument {n}" for n, each in enumerate(arguments, 1) if each.required]
            + [each.opts[0] for each in options if each.required],
        },
    )
    for word, below in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", below)
