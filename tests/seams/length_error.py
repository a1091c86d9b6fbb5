"""A user's metric."""

from medreport.metrics.base import Metric


class LengthError(Metric):
    """The words by which reports miss their references' length, as a share of that length."""

    title = "Length error"
    higher_is_better = False

    def statistics(self, predictions, references):
        written = [len(text.split()) for text in predictions]
        true = [len(each[0].split()) for each in references]
        return [(abs(ours - theirs), theirs) for ours, theirs in zip(written, true, strict=True)]

    def score(self, sums, studies):
        missed, words = sums.T
        return missed / words
