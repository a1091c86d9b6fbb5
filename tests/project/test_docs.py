"""The manual, followed as it is written."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
import typer
from ruamel.yaml import YAML

from medreport.commands.main import app
from medreport.project.params import read_params
from pipeline.__main__ import app as pipeline_app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {"medreport": app, "python -m pipeline": pipeline_app}


def blocks(page, language):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands():
    pattern = rf"^ *(?:\$ )?(?:python3 bootstrap\.py )?({'|'.join(PROGRAMS)}) (?!bench)(.*)$"
    for page in PAGES:
        for block in blocks(page, "(?:sh|console)"):
            for program, rest in re.findall(pattern, block.replace("\\\n", " "), re.MULTILINE):
                yield pytest.param(program, rest, id=f"{page.name}: {rest.partition('#')[0].strip()}")


@pytest.mark.parametrize(("program", "rest"), list(commands()))
def test_a_command_of_the_manual_has_the_options_that_it_shows(program, rest):
    command, words = typer.main.get_command(PROGRAMS[program]), shlex.split(rest, comments=True)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    known = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known


@pytest.mark.integration
def test_the_tutorial_leads_to_a_verdict_and_to_valid_settings_for_real_data(project):
    idea, real_data = map(YAML(typ="safe").load, blocks(ROOT / "docs/tutorial.md", "yaml"))
    quick = {
        "datasets.demo.studies": 60,
        "train.epochs": 1,
        "scoring.metrics": ["bleu", "nll"],
        "scoring.resamples": 100,
    }
    project.edit(idea | quick)
    printed = project.run("medreport", "train", "wide", "baseline")
    (claim,) = pd.read_csv("reports/demo/alone/claims.csv").itertuples()
    assert (claim.a, claim.b, claim.split, claim.differences) == (
        "wide",
        "baseline",
        "val",
        "model.width: 96 against 48",
    )
    assert claim.verdict in printed

    project.edit(real_data)
    assert read_params(Path("params.yaml")).dataset == "iu_xray"
