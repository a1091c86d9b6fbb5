"""Trained models in Python.

from medreport.models import load
load("data/demo/runs/token_mixer/0/model").generate("chest.dcm")
"""

from pathlib import Path

from medreport.inference.writer import Writer

__all__ = ["Writer", "load", "locate"]


def load(model: str | Path, *, device: str = "auto", beam: int | None = None) -> Writer:
    """`model` is a model folder, or a registry address such as `models:/NAME@champion`."""
    return Writer(locate(model), device, beam)


def locate(model: str | Path) -> Path:
    """The local folder of a model. An address is looked up in this project, or at `MLFLOW_TRACKING_URI`."""
    if str(model).startswith("models:"):
        from medreport.tracking.packaging import fetch_model

        return fetch_model(str(model), Path.cwd())
    folder = Path(model).expanduser()
    return folder / "model" if (folder / "run.json").is_file() else folder
