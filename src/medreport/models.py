"""Finds a trained model by its folder or its address, and loads it."""

from pathlib import Path

from medreport.inference.shared import fetch_shared, on_hub
from medreport.inference.writer import Writer

__all__ = ["Writer", "load", "locate"]


def load(
    model: str | Path, *, device: str = "auto", beam: int | None = None, trust_remote_code: bool = False
) -> Writer:
    """`model` is a model folder, the hub's `owner/name`, or an address such as `models:/NAME@champion`."""
    return Writer(locate(model, trust_remote_code=trust_remote_code), device, beam)


def locate(model: str | Path, *, trust_remote_code: bool = False) -> Path:
    """The local folder of a model. An address is looked up in this project, or at `MLFLOW_TRACKING_URI`."""
    if str(model).startswith("models:"):
        from medreport.tracking.packaging import fetch_model

        return fetch_model(str(model), Path.cwd())
    if on_hub(model):
        return fetch_shared(str(model), trust_remote_code=trust_remote_code)
    folder = Path(model).expanduser()
    return folder / "model" if (folder / "run.json").is_file() else folder
