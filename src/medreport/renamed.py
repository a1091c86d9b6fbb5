"""Every released name that has since moved or been renamed, and the import hook that keeps it working."""

import sys
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

MODULES = {
    "metrics.measures": "released",
    "metrics.settings": "metrics.scoring",
    "nn.dropout": "nn.speed",
    "nn.fused": "nn.speed",
    "nn.linear": "nn.speed",
    "project.clinic": "released",
    "project.retraining.settings": "project.retraining.policy",
    "project.settings": "project.schema",
    "reporting.offline.prose": "data.prose",
    "reporting.page.settings": "reporting.options",
    "reporting.settings": "reporting.options",
    "training.bertscore": "metrics.bertscore",
    "training.radgraph": "metrics.radgraph",
    "training.settings": "training.recipe",
}
# By the module, as it is called today. A new name lies in the same one, unless it says `module:name`.
NAMES: dict[str, dict[str, str]] = {
    "bench.timing": {"Row": "Timing"},
    "data.features": {name: f"data.store:{name}" for name in ("FORMAT", "BATCH", "CHECKED", "TOLERANCE")},
    "data.samples": {"read_ahead": "released:read_ahead"},
    "data.ranks": {"total": "all_reduce", "processes": "world_size"}
    | {"gathered": "all_gather", "wait_for_all": "barrier"},
    "inference.evaluate": {"Options": "_ReleasedOptions"},
    "inference.study": {"Study": "StudyInput"},
    "metrics.prepared": {"Training": "TrainingReports"},
    "metrics.protocols": {"R2Gen": "R2GenProtocol"},
    "metrics.scoring": {"Metric": "released:Metric"},
    "project.schema": {"Dataset": "DatasetSettings"},
    "released": {"mean_of": "metrics.resampling:mean_of"},
    "reporting.corpus": {"Corpus": "DataStatistics"},
    "reporting.page.cases": {"Study": "ShownStudy", "Report": "ShownReport"},
    "reporting.page.summary": {"Summary": "PageSummary"},
    "reporting.review.key": {"Case": "ReviewCase", "Key": "ReviewKey"},
    "training.hardware": {"claim": "select_device"},
    "training.recipe": {"Selection": "released:Selection"},
    "training.rewards": {
        name: f"released:{name}" for name in ("Cider", "TITLES", "OUTSIDE_MODELS", "Words", "RewardName")
    },
    "training.run": {"Clinic": "released:Clinic", "Workplace": "RunEnvironment"},
    "training.updates": {"Updater.descend": "update"},
}


def install() -> None:
    sys.meta_path.insert(0, _Hook)


class _Hook(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != __package__ or not (module in MODULES or module in NAMES):
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = cls(name, spec.origin or "")
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name = self.name.partition(".")[2]
        if name in MODULES:
            sys.modules[self.name] = import_module(f"{__package__}.{MODULES[name]}")
            return
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_elsewhere, name)
        for old, new in NAMES[name].items():
            if "." in old:
                _forward(getattr(module, old.split(".")[0]), old.split(".")[1], new)
            elif ":" not in new:
                setattr(module, old, getattr(module, new))


def _forward(cls: type, old: str, new: str) -> None:
    """A method's new name calls the old, so that a subclass which overrides the old one is still heard."""
    setattr(cls, old, method := getattr(cls, new))
    setattr(cls, new, wraps(method)(lambda self, *args, **named: getattr(self, old)(*args, **named)))


def _elsewhere(module: str, name: str) -> Any:
    if name not in NAMES[module]:
        raise AttributeError(f"module '{__package__}.{module}' has no attribute {name!r}")
    home, new = NAMES[module][name].split(":")
    return getattr(import_module(f"{__package__}.{home}"), new)
