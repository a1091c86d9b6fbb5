"""Clinical accuracy says how well the labels of generated reports match those of their references.

Statistics come in *blocks*. A block has each class's true positives, then their false positives, false
negatives and true negatives, and last the study's own accuracy, precision, recall and F1.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from medreport.metrics.base import Measure, Metric, References
from medreport.metrics.labelling.base import majority_vote, readable_mask
from medreport.settings import unknown
from medreport.stats.bootstrap import ResampledScores

CHEXPERT_FIVE = ("Cardiomegaly", "Edema", "Consolidation", "Atelectasis", "Pleural Effusion")
HEDGED_F1 = "clinical_f1_macro_hedged"  # What is only suspected counts on both sides, as in f1chexbert.
CLASS_COUNT = "clinical_classes"  # This score says how many classes a macro F1 is the mean of.
_EXAMPLE_SCORES = ("accuracy", "precision", "recall", "f1")  # They end each block, in this order.


class Clinical(Metric):
    """Accuracy, precision, recall, F1 and AUC of a labeller's labels: by class, micro, macro and example."""

    as_written = True
    needs_labeller = True
    scores_labels = True
    additive = False

    @classmethod
    def titles(cls) -> dict[str, str]:
        """Returns the titles of the four F1 scores."""
        titles = {f"clinical_f1_{mean}": f"Clinical F1 {mean}" for mean in ("micro", "macro", "example")}
        return titles | {HEDGED_F1: "Clinical F1 macro, hedged"}

    def statistics(self, predictions: Sequence[str], references: References) -> np.ndarray:
        """Returns blocks for the plain labels, the hedged ones, and CheXpert's five classes if they exist."""
        is_readable = self._is_readable(predictions)

        def label_both_sides(labels: Callable[[Sequence[str]], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            truth = majority_vote(
                lambda texts: np.logical_and(labels(texts), self._is_readable(texts)), references
            )
            return truth, np.logical_and(labels(predictions), is_readable)

        truth, predicted = label_both_sides(self.labels)
        # `labels` may be a plain function, which names no classes and knows no hedges.
        self._classes = getattr(self.labels, "classes", ()) or tuple(map(str, range(truth.shape[1])))
        hedged_labels = getattr(self.labels, "hedged", None)
        hedged = label_both_sides(hedged_labels) if hedged_labels else (truth, predicted)
        blocks = [_make_block(truth, predicted), _make_block(*hedged)]
        if set(CHEXPERT_FIVE) <= set(self._classes):
            five = [self._classes.index(name) for name in CHEXPERT_FIVE]
            blocks.append(_make_block(truth[:, five], predicted[:, five]))
        # Two reports without a positive class agree only if both can be read.
        both_readable = (is_readable & majority_vote(self._is_readable, references))[:, 0]
        for block in blocks:
            block[~both_readable, -len(_EXAMPLE_SCORES) :] = 0
        return np.hstack(blocks)

    def score(self, sums: np.ndarray, studies: np.ndarray) -> ResampledScores:
        """Returns every clinical score. The means over CheXpert's five classes are named `clinical5_*`."""
        plain, hedged, five = self._split_blocks(sums)
        scores = _block_scores(plain, studies, self._classes)
        scores[HEDGED_F1, ""] = _confusion_scores(*_confusion_counts(hedged))["f1"].mean(axis=1)
        if five.size:
            for (name, cls), draws in _block_scores(five, studies, CHEXPERT_FIVE).items():
                if not cls:
                    scores[name.replace("clinical", "clinical5"), ""] = draws
        scores[CLASS_COUNT, ""] = np.full(len(sums), len(self._classes))
        return scores

    def measure(self, references: References, read: Callable[[str], str] = str) -> Measure:
        """Returns the usual measure, with a formula of its own for subsets."""
        return replace(super().measure(references, read), subset_formula=self._subset_formula)

    def _subset_formula(self, statistics: np.ndarray, weights: np.ndarray) -> ResampledScores:
        """Returns a subset's headline scores, with macro F1 over the classes that its references have.

        Over all classes, a perfect run would score only the share of them that occur in the subset.
        """
        sums = weights @ statistics
        all_scores = self.named_scores(sums, weights.sum(axis=1))
        scores = {(name, ""): all_scores[name, ""] for name in self.titles()}
        plain, hedged, _ = self._split_blocks(sums)
        scores["clinical_f1_macro", ""], scores[CLASS_COUNT, ""] = _macro_f1_of_present_classes(plain)
        scores[HEDGED_F1, ""], _ = _macro_f1_of_present_classes(hedged)
        return scores

    def _split_blocks(self, sums: np.ndarray) -> list[np.ndarray]:
        """Returns the three blocks of `statistics`. The third may have no columns."""
        width = 4 * len(self._classes) + len(_EXAMPLE_SCORES)
        return np.split(sums, [width, 2 * width], axis=1)

    def _is_readable(self, reports: Sequence[str]) -> np.ndarray:
        """Returns (reports, 1) booleans: whether the labeller can read each report."""
        labeller = self.labeller_used()
        return (readable_mask(labeller, reports) if labeller else np.ones(len(reports), dtype=bool))[:, None]


def positive_mask(labels: np.ndarray, uncertain: Literal["negative", "positive"] = "negative") -> np.ndarray:
    """Returns where a labeller's labels (1, 0, -1, NaN) count as present. Unmentioned counts as absent."""
    if uncertain not in ("negative", "positive"):
        raise unknown("policy for uncertain labels", uncertain, ("negative", "positive"))
    return np.isin(labels, (1, -1) if uncertain == "positive" else (1,))


def example_f1(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Returns each study's F1 over the classes. Two reports without a positive class agree, and score 1."""
    return _example_scores(truth, predicted)["f1"]


def clinical_scores(
    truth: np.ndarray, predicted: np.ndarray, classes: Sequence[str], weights: np.ndarray
) -> ResampledScores:
    """Returns every clinical score of some labels, with one value for each row of `weights`.

    `truth` and `predicted` are (studies, classes) booleans. `weights` is (resamples, studies), and says
    how often each study is drawn. A precision, recall or F1 with nothing to divide by is 0, also in
    macro means. AUC is NaN unless the class is both present and absent, and its macro mean skips those.
    """
    truth, predicted = np.asarray(truth, dtype=bool), np.asarray(predicted, dtype=bool)
    weights = np.asarray(weights, dtype=float)
    if not truth.shape == predicted.shape == (weights.shape[1], len(classes)):
        raise ValueError(
            f"Expected {weights.shape[1]} studies × {len(classes)} classes, "
            f"got {truth.shape} and {predicted.shape}."
        )
    return _block_scores(weights @ _make_block(truth, predicted), weights.sum(axis=1), classes)


def _make_block(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Returns a (studies, 4 * classes + 4) block of statistics, from (studies, classes) booleans."""
    confusion = (truth & predicted, ~truth & predicted, truth & ~predicted, ~truth & ~predicted)
    return np.column_stack([*confusion, *_example_scores(truth, predicted).values()])


def _confusion_counts(block: np.ndarray) -> list[np.ndarray]:
    """Returns a block's true and false positives and false and true negatives, each (rows, classes)."""
    return np.split(block[:, : -len(_EXAMPLE_SCORES)], 4, axis=1)


def _block_scores(block: np.ndarray, studies: np.ndarray, classes: Sequence[str]) -> ResampledScores:
    """Returns the micro, macro, example and per-class scores of a block that is summed over `studies`."""
    tp, fp, fn, tn = _confusion_counts(block)
    scores = {}
    for name, values in _confusion_scores(*(counts.sum(axis=1) for counts in (tp, fp, fn, tn))).items():
        scores[f"clinical_{name}_micro", ""] = values
    per_class = _confusion_scores(tp, fp, fn, tn)
    for name, values in per_class.items():
        defined_classes = np.isfinite(values).sum(axis=1)
        scores[f"clinical_{name}_macro", ""] = _ratio(np.nansum(values, axis=1), defined_classes, np.nan)
    for name, values in zip(_EXAMPLE_SCORES, block[:, -len(_EXAMPLE_SCORES) :].T, strict=True):
        scores[f"clinical_{name}_example", ""] = _ratio(values, studies, np.nan)
    for name, values in (per_class | {"support": tp + fn}).items():
        for cls, column in zip(classes, values.T, strict=True):
            scores[f"clinical_{name}", cls] = column
    return scores


def _macro_f1_of_present_classes(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each resample's mean F1 over the classes that occur in its references, and their number."""
    tp, fp, fn, tn = _confusion_counts(block)
    class_count = (tp + fn > 0).sum(axis=1)
    return _ratio(_confusion_scores(tp, fp, fn, tn)["f1"].sum(axis=1), class_count, np.nan), class_count


def _confusion_scores(
    tp: np.ndarray, fp: np.ndarray, fn: np.ndarray, tn: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns accuracy, precision, recall, F1 and AUC, from the cells of confusion matrices."""
    return {
        "accuracy": _ratio(tp + tn, tp + fp + fn + tn, np.nan),
        "precision": _ratio(tp, tp + fp, 0),
        "recall": _ratio(tp, tp + fn, 0),
        "f1": _ratio(2 * tp, 2 * tp + fp + fn, 0),
        # Hard labels give the ROC curve one corner: its area is the mean of sensitivity and specificity.
        "auc": (_ratio(tp, tp + fn, np.nan) + _ratio(tn, tn + fp, np.nan)) / 2,
    }


def _example_scores(truth: np.ndarray, predicted: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each study's own scores. One with nothing to divide by is 1 if the labels agree, or else 0."""
    hits = np.logical_and(truth, predicted).sum(axis=1)
    true_count, predicted_count = truth.sum(axis=1), predicted.sum(axis=1)
    exact_match = (truth == predicted).all(axis=1).astype(float)
    return {
        "accuracy": exact_match,
        "precision": _ratio(hits, predicted_count, exact_match),
        "recall": _ratio(hits, true_count, exact_match),
        "f1": _ratio(2 * hits, true_count + predicted_count, exact_match),
    }


def _ratio(numerator: np.ndarray, denominator: np.ndarray, default: np.ndarray | float) -> np.ndarray:
    """Divides element by element, and gives `default` where the denominator is 0."""
    result = np.full(numerator.shape, default, dtype=float)
    return np.divide(numerator, denominator, out=result, where=denominator > 0)
