"""Grounded's model, which states the findings that its classifier thinks likely and hedges doubtful ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medreport.data.context import INDICATION, HashedWords
from medreport.data.loader import Batch, Loader, Sample
from medreport.decoding.config import Search
from medreport.errors import MedreportError
from medreport.methods.base import ONE_VIEW, Method, OutsideData, Parts, Report, TrainingData
from medreport.methods.grounded import phrasebook
from medreport.methods.grounded.classifier import Classifier, OutsideRows, SourceReader
from medreport.methods.grounded.outlines import Outlines
from medreport.methods.grounded.targets import Targets
from medreport.nn.ridge import CHUNK_ROWS
from medreport.nn.trunks import TrunkSettings, pool_to_grid
from medreport.nn.vision import Vision
from medreport.progress import progress
from medreport.settings import Range, Share

GRID_WEIGHTS = {3: 0.75, 1: 0.25}  # A view is pooled to grids of these sizes, which count this much.
OTHER_VIEWS_WEIGHT = 0.5  # The first view's weight is 1.
INDICATION_WEIGHT = 0.25
INDICATION_BUCKETS = 1024  # An indication's words are hashed into this many columns.
CALIBRATION_FOLDS = 5
SUSPECTED_FROM = 0.25  # Below this probability, a hedge says only that the finding cannot be excluded.
MIN_ODDS_RATIO = 2  # That weaker hedge also needs this many times the finding's odds in the training set.
MAX_NOT_EXCLUDED = 3  # A longer list of findings that cannot be excluded says nothing.
DETAIL_FROM = 0.8  # A side, size or zone is stated from this probability on, given its finding.
EMPTY_REPORT = "Nothing is reported."


@dataclass(frozen=True)
class GroundedSettings:
    """Grounded's settings under `model`."""

    penalty: Annotated[float, Range(1e-3)] = 4.0  # The ridge regression's penalty.
    likely: Share = 0.5  # A finding is stated from this probability on.
    doubtful: Share = 0.1  # A finding is hedged from this probability on.
    context: tuple[Literal["indication"], ...] = ()
    incidental: bool = False  # It also reports six findings that CheXpert's classes lack, such as scoliosis.


class Sentence(NamedTuple):
    """One sentence of a composed report."""

    text: str
    class_weights: Tensor  # (classes,) The evidence for the sentence is this weighted sum of the log-odds.


class Grounded(Method):
    """A calibrated classifier on frozen features, and rules that turn its probabilities into a report."""

    Settings = GroundedSettings
    holds = "the words of its training reports, and sentences of them"
    without_labeller = "With no labeller it predicts no findings, and only picks sentences by their words."

    def __init__(self, settings: GroundedSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        self.classifier = Classifier(parts.assets.setdefault("classifier", {}))
        self.outlines = Outlines(parts.assets.setdefault("outlines", {}))
        self.class_info: dict[str, Any] = parts.assets.setdefault("findings", {})  # See `Targets.class_info`.

    # Generating

    def write(self, batch: Batch, search: Search) -> list[Report]:
        """Returns each study's composed report, with the probability of every class. Nothing is searched."""
        log_odds, composed = self.compose(batch)
        reports = []
        for sentences, probabilities in zip(composed, log_odds.sigmoid().tolist(), strict=True):
            report = Report(" ".join(sentence.text for sentence in sentences))
            findings = dict(zip(self.class_info["classes"], probabilities, strict=True))
            reports.append(report.with_findings(findings))
        return reports

    def sentence_scores(self, batch: Batch) -> list[Tensor]:
        """Returns, for Grad-CAM, the log-odds that each sentence of a single study's report rests on."""
        log_odds, (sentences,) = self.compose(batch)
        return [log_odds[0] @ sentence.class_weights.to(log_odds) for sentence in sentences]

    def finding_logits(self, batch: Batch, classes: Sequence[str]) -> dict[str, Tensor]:
        """Returns the log-odds of every class."""
        log_odds, _ = self.compose(batch)
        return dict(zip(self.class_info["classes"], log_odds.T, strict=True))

    def compose(self, batch: Batch) -> tuple[Tensor, list[list[Sentence]]]:
        """Returns the (studies, classes) log-odds, and each study's sentences."""
        log_odds, word_counts = self.classify(batch)
        log_odds, detail_log_odds = log_odds.tensor_split([len(self.class_info["classes"])], dim=1)
        mentioned = self.select_findings(log_odds.detach())
        studies = zip(
            log_odds.sigmoid().tolist(),
            mentioned.tolist(),
            (detail_log_odds.sigmoid() >= DETAIL_FROM).tolist(),
            self.outlines.choose(word_counts.detach(), mentioned),
            strict=True,
        )
        texts = self.outlines.assets["texts"]
        contradicts = self.outlines.against.cpu()
        reports = []
        for probabilities, is_mentioned, is_sure_detail, outline in studies:
            sentences = self.describe_findings(probabilities, is_mentioned, is_sure_detail)
            sentences += [Sentence(texts[index], -contradicts[index]) for index in outline]
            reports.append(sentences or [Sentence(EMPTY_REPORT, contradicts[0])])
        return log_odds, reports

    def classify(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the log-odds of the classes and then of their details, and the expected word counts."""
        return self.classifier(*self.sources(batch))

    @property
    def frozen_vision(self) -> Vision:
        """The image encoder whose features the linear classifier reads."""
        return self.vision

    def sources(self, batch: Batch) -> tuple[list[Tensor], Tensor]:
        """Returns the classifier's inputs, each (studies, columns), and (studies, sources) flags of presence.

        The sources are the first view, the mean of the other views and, if it is read, the indication.
        """
        maps = self.frozen_vision(batch.images).mT.unflatten(2, (self.frozen_vision.grid, -1))
        views = batch.by_study(
            torch.cat([pool_to_grid(maps, side).flatten(1) for side in GRID_WEIGHTS], dim=1)
        )
        other_views = batch.present[:, 1:].sum(1)
        sources = [views[:, 0], views[:, 1:].sum(1) / other_views.clamp(min=1)[:, None]]
        present = [batch.present[:, 0], other_views > 0]
        if self.settings.context:
            words = torch.zeros(len(views), INDICATION_BUCKETS)
            for row, text in zip(words, batch.context[INDICATION], strict=True):
                row[[token % INDICATION_BUCKETS for token in HashedWords().token_ids(text)]] = 1
            sources.append(F.normalize(words).to(views))
            present.append(sources[-1].any(1))
        return sources, torch.stack(present, dim=1)

    def select_findings(self, log_odds: Tensor) -> Tensor:
        """Returns (studies, classes) flags of the findings that a report may mention, and must not deny.

        Of two findings that never occur together, only the likelier is selected.
        """
        info = self.class_info
        probabilities = log_odds.sigmoid()
        is_raised = log_odds >= log_odds.new_tensor(info["rates"]).logit(1e-6) + np.log(MIN_ODDS_RATIO)
        is_hedged = (probabilities >= self.settings.doubtful) & (
            is_raised | (probabilities >= SUSPECTED_FROM)
        )
        selected = (probabilities >= self.settings.likely) | is_hedged
        selected &= selected.new_tensor([name != info["normal"] for name in info["classes"]])
        # An incidental finding that is too unlikely to be mentioned must not cost the report a sentence.
        # A labeller's own class may have the same name, and keeps its own wording.
        incidentals = phrasebook.INCIDENTALS.keys() - info["learnt"]
        is_incidental = selected.new_tensor([name in incidentals for name in info["classes"]])
        selected &= ~is_incidental | (probabilities >= min(SUSPECTED_FROM, self.settings.likely))

        classes = log_odds.shape[1]
        exclusive = selected.new_tensor(info["exclusive"]).view(classes, classes)
        other_is_likelier = log_odds[:, None] > log_odds[:, :, None]  # (studies, class, other class)
        return selected & ~(exclusive & selected[:, None] & other_is_likelier).any(-1)

    def describe_findings(
        self, probabilities: list[float], is_mentioned: list[bool], is_sure_detail: list[bool]
    ) -> list[Sentence]:
        """Returns the sentences about one study's findings, likeliest first."""
        info = self.class_info
        names = info["classes"]
        one_hot = torch.eye(len(names))
        sentences: list[Sentence] = []
        not_excluded: list[int] = []
        mentioned = compress(range(len(names)), is_mentioned)
        for index in sorted(mentioned, key=lambda index: -probabilities[index]):
            name = names[index]
            is_likely = probabilities[index] >= self.settings.likely
            if name in info["learnt"]:
                stated, hedged = info["learnt"][name]
                sentences.append(Sentence(stated if is_likely else hedged, one_hot[index]))
            elif is_likely:
                sure_details = compress(info["details"], is_sure_detail)
                details = [detail for finding, detail in sure_details if finding == name]
                sentences.append(Sentence(phrasebook.statement(name, details), one_hot[index]))
            elif probabilities[index] >= SUSPECTED_FROM:
                sentences.append(Sentence(phrasebook.hedge(name), one_hot[index]))
            elif len(not_excluded) < MAX_NOT_EXCLUDED and name not in phrasebook.NEVER_WEAKLY_HEDGED:
                not_excluded.append(index)
        if not_excluded:
            text = phrasebook.weak_hedge([names[index] for index in not_excluded])
            sentences.append(Sentence(text, one_hot[not_excluded].sum(0)))
        return [sentence for sentence in sentences if sentence.text]  # A learnt finding may have no hedge.

    # Fitting

    def prepare(self, course: TrainingData) -> None:
        """Fits the whole model, in closed form except for the calibration.

        The seed decides only the folds.
        """
        self.fit(course.training, self.make_targets(course), course.outside)

    def make_targets(self, course: TrainingData) -> Targets:
        """Returns what the training reports say of each study."""
        return Targets(course.training.samples, course.findings, incidental=self.settings.incidental)

    @torch.no_grad()
    def fit(self, training: Loader, targets: Targets, outside: OutsideData | None) -> None:
        """Fits the linear classifier and the outlines. The loaders give `frozen_vision`'s cached features."""
        samples = training.samples
        # The runs in reports/ made this draw before `_patient_folds` made its own. The result is unused, but
        # without it a seed would give other folds, and their recorded scores could not be reproduced.
        torch.randperm(len(samples))
        self.class_info.update(targets.class_info)
        word_counts = self.outlines.fit(targets.reports, *targets.normal_sentences())
        read_sources = partial(self._read_sources, training)
        first_view, other_views, *_ = statistics = _source_statistics(read_sources, len(samples))
        self.parts.assets[ONE_VIEW] = not other_views.studies
        scales = [
            self._view_scale(first_view.std),
            OTHER_VIEWS_WEIGHT**0.5 * self._view_scale(other_views.std),
        ]
        if self.settings.context:
            scales.append(torch.full((INDICATION_BUCKETS,), INDICATION_WEIGHT**0.5))
        self.classifier.fit(
            read_sources,
            centres=[source.mean for source in statistics],
            scales=scales,
            truth=targets.truth,
            counts=word_counts,
            broader=targets.broader,
            folds=_patient_folds(samples),
            penalty=self.settings.penalty,
            outside=self._outside_rows(outside, targets) if outside else None,
        )

    def _read_sources(self, loader: Loader, rows: Tensor) -> tuple[list[Tensor], Tensor]:
        """Returns `sources` for some of a loader's samples, on the CPU."""
        batches = []
        for batch in replace(loader, samples=[loader.samples[row] for row in rows.tolist()]).in_order():
            sources, present = self.sources(batch)
            batches.append([tensor.cpu() for tensor in (*sources, present)])
        *sources, present = map(torch.cat, zip(*batches, strict=True))
        return sources, present

    def _outside_rows(self, outside: OutsideData, targets: Targets) -> OutsideRows:
        """Returns the outside studies as the classifier takes them. They label no detail of a finding."""
        unlabelled = targets.truth.shape[1] - len(outside.classes)
        truth = F.pad(torch.from_numpy(outside.truth).float(), (0, unlabelled), value=torch.nan)
        groups = torch.from_numpy(outside.groups)
        return OutsideRows(partial(self._read_sources, outside.loader), truth, groups, outside.weight)

    def _view_scale(self, std: Tensor) -> Tensor:
        """Returns column scales that give a grid's columns one variance, and the view a mean square of 1."""
        variances = []
        for side, weight in GRID_WEIGHTS.items():
            columns = self.frozen_vision.channels * side**2
            variances.append(torch.full((columns,), weight / columns))
        return torch.where(std > 1e-4, torch.cat(variances).sqrt() / std, 0)

    # Facts about the settings

    @classmethod
    def check(cls, settings: GroundedSettings, trunk: TrunkSettings) -> None:
        """Raises `MedreportError` unless the trunk is frozen."""
        if trunk.fine_tune:
            raise MedreportError(
                "grounded fits its classifier to a frozen trunk. Set trunk.fine_tune to false."
            )

    @classmethod
    def ignores(cls, part: str, key: str) -> bool:
        """Returns true for the optimiser's settings and for `train.search`, which a subclass may use."""
        return super().ignores(part, key) or (cls is Grounded and (part, key) == ("train", "search"))

    @classmethod
    def uses_labeller(cls, settings: GroundedSettings) -> bool:
        """Returns true, since the classifier is trained on the labeller's findings."""
        return True

    @classmethod
    def reads_context(cls, settings: GroundedSettings) -> Sequence[str]:
        """Returns the indication's column, if `context` asks for it."""
        return settings.context


class _SourceStatistics(NamedTuple):
    """The statistics of one of the classifier's sources, over the training studies that have it."""

    studies: int
    mean: Tensor  # (columns,)
    std: Tensor  # (columns,)


def _source_statistics(read_sources: SourceReader, studies: int) -> list[_SourceStatistics]:
    """Returns each source's statistics, reading the studies a chunk at a time."""
    moments: dict[int, Tensor] = {}  # source -> (3, columns): the count, the sum and the sum of squares
    for rows in progress(torch.arange(studies).split(CHUNK_ROWS), "Measuring the features", "chunks"):
        sources, present = read_sources(rows)
        for index, source in enumerate(sources):
            x = source[present[:, index]].double()
            chunk_moments = torch.stack([x.new_full(x.shape[1:], len(x)), x.sum(0), x.square().sum(0)])
            moments[index] = moments.get(index, 0) + chunk_moments
    statistics = []
    for count, total, squares in moments.values():
        mean = total / count.clamp(min=1)
        variance = (squares - total * mean).clamp(min=0) / (count - 1).clamp(min=1)
        statistics.append(_SourceStatistics(int(count[0]), mean.float(), variance.sqrt().float()))
    return statistics


def _patient_folds(samples: Sequence[Sample]) -> Tensor:
    """Returns a random calibration fold for each sample, the same for all of a patient's studies.

    If a patient were in two folds, the held-out scores would be too good and the probabilities too sure.
    """
    _, patients = np.unique([sample.patient for sample in samples], return_inverse=True)
    return torch.randperm(patients.max() + 1)[patients] % CALIBRATION_FOLDS
