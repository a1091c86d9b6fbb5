"""The commands of a project folder: `demo`, `init`, `train`, `upgrade` and `ui`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def demo(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("demo_project")) -> None:
    """Make a first project, train a model on synthetic chest images, and show its scores and a report."""
    from medreport.project.demo_command import run_demo

    run_demo(folder)


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Make a project folder: dvc.yaml, params.yaml, presets.yaml and pipeline/."""
    from medreport.project.init import init_project

    init_project(folder)
    print(f"Made {folder}. Edit params.yaml there if you like, commit the files, and run `dvc repro`.")


@app.command("train")
def train_alone(experiments: Annotated[list[str], typer.Argument(metavar="EXPERIMENT...")]) -> None:
    """Train only these experiments of params.yaml, and score them on validation."""
    from medreport.project.train_command import train_and_score

    train_and_score(experiments)


@app.command()
def upgrade() -> None:
    """Bring a project of an earlier release up to date, keeping the runs that have not changed."""
    from medreport.project.upgrade.command import upgrade_project

    print(upgrade_project())


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Open this project's MLflow UI on 127.0.0.1, at an address that logs you in."""
    from medreport.project.layout import project_home
    from medreport.project.pulled_runs import log_pulled_runs
    from medreport.tracking.ui import serve_ui

    log_pulled_runs()
    serve_ui(project_home(), port)
