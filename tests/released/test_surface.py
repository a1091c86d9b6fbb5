"""A program written against a release keeps working."""

import ast
import importlib.util
import json
import subprocess
import sys
import zipfile
from importlib import import_module

import pytest
import toys
from released import surface, usage
from torch import nn

from medreport.methods.base import Parts
from medreport.methods.ratchet import Ratchet, RatchetSettings
from medreport.nn.layers import Encoder
from medreport.nn.speed import Linear, speed_up
from medreport.nn.trunks import TrunkSettings


def test_every_name_is_there_and_takes_its_old_calls(release):
    faults = []
    for module, names in json.loads((release / "names.json").read_bytes()).items():
        for name, old in ({"__name__": None} | names).items():
            try:
                if module == "medreport.__main__":  # importing it would run it
                    assert importlib.util.find_spec(module)
                    continue
                now = surface.signature(module, name)
                if old is not None:
                    check_calls(old, now)
            except (ImportError, AttributeError, TypeError) as error:
                faults.append(f"{module}: {name}{old or ''}: {error}")
    assert not faults, "\n".join(faults)


def check_calls(old, now):
    """Binds the longest and shortest calls, by place and by keyword. Each argument's value is its name."""
    if now is None:
        raise TypeError("it is no longer a function or a class")
    given = ast.parse(f"def f{old}: ...").body[0].args
    placed = [each.arg for each in (*given.posonlyargs, *given.args)]
    named = {each.arg: each.arg for each in given.kwonlyargs}
    needed = {
        each.arg: 0 for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not default
    }
    only = len(given.posonlyargs)

    now.bind(*placed[: len(placed) - len(given.defaults)], **needed)
    now.bind(*placed[:only], **{name: name for name in placed[only:]}, **named)
    more, others = ["more"] * bool(given.vararg), {"other": 0} if given.kwarg else {}
    bound = now.bind(*placed, *more, **named, **others).arguments
    if moved := [name for name in placed[only:] if bound.get(name, name) not in (name, tuple(placed))]:
        raise TypeError(f"{', '.join(moved)} changed places")


def test_every_command_takes_its_old_arguments_and_flags(release):
    commands = surface.commands()
    for name, old in json.loads((release / "commands.json").read_bytes()).items():
        assert name in commands
        assert set(old["flags"]) <= set(commands[name]["flags"]), name
        assert set(old["required"]) >= set(commands[name]["required"]), name
        assert len(old["arguments"]) <= len(commands[name]["arguments"]), name
        assert old["arguments"].count("many") <= commands[name]["arguments"].count("many"), name


@pytest.mark.usefixtures("project")
def test_programs_print_what_they_printed(expected):
    for program, lines in expected["programs"].items():
        remaining = iter(usage.printed_by(program))  # a new metric may add lines between them
        for line in lines:
            assert line in remaining, program


@pytest.mark.integration
def test_a_projects_own_copy_of_the_flows_starts(release, tmp_path):
    with zipfile.ZipFile(release / "pipeline.zip") as archive:
        archive.extractall(tmp_path)
    modules = ", ".join(f"pipeline.{path.stem}" for path in tmp_path.glob("pipeline/[a-z]*.py"))
    code = f"import {modules}, pipeline.__main__ as flows; print(flows.__file__); flows.app(['--help'])"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert str(tmp_path.resolve()) in done.stdout


def test_a_subclass_that_overrides_a_renamed_method_is_still_called():
    from medreport.training.updates import Updater

    class Mine(Updater):
        def __init__(self):
            self.rates = []

        def descend(self, loss, rate=1.0):
            self.rates.append(rate)

    (mine := Mine()).update(None, 0.5)
    assert mine.rates == [0.5]


def test_named_tuples_still_unpack(release):
    for module, names in json.loads((release / "names.json").read_bytes()).items():
        for name, old in names.items():
            if old and "." not in name and hasattr(cls := getattr(import_module(module), name), "_fields"):
                assert len(cls._fields) == old.count(",") + 1, name


def test_a_users_own_layers_stay_stock():
    class Mine(Ratchet):
        def __init__(self, settings, parts):
            super().__init__(settings, parts)
            self.mine = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), Encoder(settings))

    model = speed_up(Mine(RatchetSettings(width=8, heads=2), Parts(toys.VOCABULARY, TrunkSettings())))
    assert [type(layer) for layer in model.mine[:2]] == [nn.Linear, nn.Dropout]
    assert type(model.project[0]) is type(model.mine[2].layers[0].feed_forward[0]) is Linear
