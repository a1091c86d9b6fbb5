"""Finds a labeller by name, and refuses one that cannot read a data set's reports."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medreport.errors import MedreportError
from medreport.files import file_digest
from medreport.metrics.labelling.base import Labeller
from medreport.metrics.labelling.bladder import BladderLabeller
from medreport.metrics.labelling.given import are_labels
from medreport.metrics.labelling.rules.labeller import RuleLabeller
from medreport.plugins import file_of, load_class, own_imports, user_code_digest
from medreport.settings import unknown

_NAMES = ("rules", "chexbert", "chexbert:PATH", "bladder", "FILE.py:Name", "none")
_MIN_RECOGNISED_SHARE = 0.2
_SAMPLE_SIZE = 2000


def get_labeller(name: str, device: Any = "auto") -> Labeller | None:
    """Returns the labeller `rules`, `chexbert`, `chexbert:PATH`, `bladder` or `FILE.py:Name`.

    The name `none` gives None.
    """
    check_labeller_name(name)
    if file := file_of(name):
        return _UserLabeller(name, file)
    if name == "rules":
        return RuleLabeller()
    if name == "bladder":
        return BladderLabeller()
    if name == "none":
        return None
    from medreport.metrics.labelling.chexbert import CheXbert

    return CheXbert(_chexbert_checkpoint(name), device)


def labeller_file(name: str) -> Path | None:
    """Returns the user's code or checkpoint that a labeller's name points to, if there is one."""
    return file_of(name) or _chexbert_checkpoint(name)


def check_labeller_name(name: str) -> None:
    """Raises an error for an unknown name or a missing file, without loading weights or running code."""
    if file := labeller_file(name):
        if not file.is_file():
            raise MedreportError(f"Cannot load the labeller {name}: there is no file {file}.")
    elif name not in _NAMES:
        raise unknown("labeller", name, _NAMES)


def check_recognises(labeller: Labeller, references: Sequence[str]) -> None:
    """Raises an error if the labeller recognises under a fifth of the references.

    It would call them all normal.
    """
    if reason := why_unrecognised(labeller, references):
        raise MedreportError(
            f"{reason[0].upper()}{reason[1:]}, so its labels and any clinical score would mean nothing. "
            "`rules` and `chexbert` read chest X-ray reports in English, and `bladder` reads bladder "
            "pathology. Choose the one that fits, write your own (FILE.py:Name), or score with the "
            "labeller `none`."
        )


def why_unrecognised(labeller: Labeller, references: Sequence[str]) -> str:
    """Returns the reason why the labeller does not fit a data set, or "" if it fits."""
    references = [references] if isinstance(references, str) else references
    non_empty = [text for text in references if text.strip()]
    if not non_empty or are_labels(non_empty):
        return ""
    sample = [
        non_empty[index] for index in np.random.default_rng(0).permutation(len(non_empty))[:_SAMPLE_SIZE]
    ]
    if hasattr(labeller, "recognises"):
        fits_any_organ = getattr(labeller, "fits_any_organ", lambda report: False)
        unrecognised = [text for text in sample if not labeller.recognises(text)]
        recognised = len(sample) - len(unrecognised)
        checked = recognised + sum(not fits_any_organ(text) for text in unrecognised)
    else:
        recognised = _mentions_findings(labeller, sample).sum()
        checked = len(sample)
    if recognised >= _MIN_RECOGNISED_SHARE * checked:
        return ""
    return f"the labeller {labeller.name} recognises {recognised} of the {checked} reports checked"


def _mentions_findings(labeller: Labeller, reports: Sequence[str]) -> np.ndarray:
    """Returns, for each report, whether it has a label for any class other than the normal one."""
    is_finding = [name != labeller.normal_class for name in labeller.classes]
    return np.isfinite(labeller(reports)[:, is_finding]).any(axis=1)


def _chexbert_checkpoint(name: str) -> Path | None:
    """Returns the path in `chexbert:PATH`, or None for any other name."""
    kind, _, path = name.partition(":")
    return Path(path).expanduser() if kind == "chexbert" and path else None


class _UserLabeller:
    """Wraps a user's labeller, checks what it returns, and adds a digest of its code to its name."""

    def __init__(self, address: str, file: Path) -> None:
        cls = load_class(address)
        try:
            self._labeller = cls()
        except Exception as error:
            raise MedreportError(
                f"Cannot build the labeller {address} without arguments: {type(error).__name__}: {error}"
            ) from error
        classes = getattr(self._labeller, "classes", None)
        if not (
            callable(self._labeller)
            and isinstance(classes, list | tuple)
            and all(isinstance(name, str) and name for name in classes)
            and 0 < len(classes) == len(set(classes))
        ):
            raise MedreportError(
                f"The labeller {address} needs `classes`, a tuple of distinct names, "
                "and a method `__call__(self, reports)`."
            )
        # Stored signatures hold the digest of a lone file's bytes.
        code_digest = user_code_digest(file) if own_imports(file) else file_digest(file)
        self.name = f"{getattr(self._labeller, 'name', cls.__name__)}-{code_digest[:8]}"
        self.classes = tuple(classes)
        self.normal_class: str | None = getattr(self._labeller, "normal_class", None)
        if self.normal_class not in (None, *classes):
            raise unknown(f"normal_class of {address}:", self.normal_class, classes)
        if hasattr(self._labeller, "recognises"):
            self.recognises = self._labeller.recognises
            self.can_read = self._is_recognised_or_has_findings

    def _is_recognised_or_has_findings(self, report: str) -> bool:
        return bool(self.recognises(report) or _mentions_findings(self, [report])[0])

    def __call__(self, reports: Sequence[str]) -> np.ndarray:
        """Returns the user's labels, once their shape and values have been checked."""
        reports = [reports] if isinstance(reports, str) else reports
        shape = (len(reports), len(self.classes))
        if not len(reports):
            return np.empty(shape)
        try:
            labels = np.asarray(self._labeller(list(reports)), dtype=float)
        except Exception as error:
            # The error's own text may quote a report.
            raise MedreportError(
                f"The labeller {self.name} failed with {type(error).__name__}. It must take a list of "
                "reports and return numbers. Call it from Python to see the traceback."
            ) from error
        if labels.shape != shape:
            raise MedreportError(
                f"The labeller {self.name} returned shape {labels.shape}; reports × classes is {shape}."
            )
        if not (np.isin(labels, (1, 0, -1)) | np.isnan(labels)).all():
            raise MedreportError(f"The labeller {self.name} returned values other than 1, 0, -1 and NaN.")
        return labels
