"""Scores a model on any data set, beside its floors, with the pipeline's own prediction step and scorer."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from medreport.data.context import PRIOR_COPY, source_columns
from medreport.data.ingest import ingest
from medreport.data.public_data import recognise
from medreport.data.sentences import join_with_and
from medreport.data.source import Source
from medreport.data.studies import EXTRA_SPLIT, RESERVED_COLUMNS, is_studies_table, read_studies
from medreport.data.study_labels import UNCERTAIN_LABELS, has_labels_alone
from medreport.data.vocabulary import SPECIALS, Vocabulary, WrittenVocabulary
from medreport.data.words import Splitter, get_splitter
from medreport.decoding.config import STRATEGY_TITLES, Search
from medreport.errors import MedreportError
from medreport.inference.annotations import Annotations
from medreport.inference.evaluation_floors import baseline_floor, label_floors, report_floors
from medreport.inference.gradcam import check_explainable
from medreport.inference.search_options import with_options
from medreport.inference.training_overlap import TrainingSet, find_overlap, overlap_notes
from medreport.methods.base import Method
from medreport.metrics.diversity import collapse_warning
from medreport.metrics.evaluation.left_out import left_out_notes
from medreport.metrics.evaluation.results import check_protocols, score_runs
from medreport.metrics.evaluation.subgroups import group_studies
from medreport.metrics.pointing import POINTING
from medreport.metrics.registry import DEFAULT_METRICS, get_metric
from medreport.metrics.standalone import Options
from medreport.plugins import file_of
from medreport.settings import unknown
from medreport.training.config import HardwareConfig, RunConfig
from medreport.training.data_origin import Origin
from medreport.training.hardware import select_device
from medreport.training.model_folder import load_model
from medreport.training.predict import predict

log = logging.getLogger(__name__)

_SPLITS = ("val", "test", "all")
_BATCH_SIZE = 32
_LABEL_METRICS = ("clinical", "finding_auc")  # These are the default where studies have labels alone.


class Evaluation(NamedTuple):
    """The scores of a model and of its floors on one split."""

    results: pd.DataFrame  # It is like results.csv. The experiments are `model` and the floors.
    predictions: pd.DataFrame  # These are the model's.
    notes: list[str]  # These must be shown beside the scores.
    overlapping: int = 0  # This many studies were not scored, since the model was trained on them.
    synthetic: bool = False
    metrics: Sequence[str] = DEFAULT_METRICS
    by: Sequence[str] = ()
    labels_alone: bool = False  # The studies have labels and no reports.


def evaluate_model(
    folder: Path,
    source: Path,
    options: Options,
    *,
    split: str | None = None,
    by: Sequence[str] = (),
    classes: Mapping[str, str] | None = None,
    boxes: Path | None = None,
    strategy: str | None = None,
    neighbours: int = 5000,
    device: str = "auto",
    cache: Path | None = None,
    training: TrainingSet | None = None,
) -> Evaluation:
    """Scores the model in `folder` on a studies table, or on anything that ingest reads with no options.

    The studies take the place of the `references`, `train` and `sections` of `options`. The default `split`
    is the test split, or all the studies if they have labels alone and no split. `classes` maps the data's
    labels, and the findings of the `boxes`, to the labeller's classes. The nearest neighbour is sought among
    at most `neighbours` training studies. `cache` keeps image features.

    The studies that the model was trained on are left out. By default, its folder says which they are.
    """
    if split not in (None, *_SPLITS):
        raise unknown("split", split, _SPLITS)
    if neighbours < 0:
        raise MedreportError(f"--neighbours must be at least 0, not {neighbours}.")
    classes = dict(classes or {})
    training = training or TrainingSet(Origin.load(folder))
    torch_device = select_device(HardwareConfig(device))
    model, config = load_model(folder)
    search = with_options(config.train.search, model, strategy)
    splitter = _choose_splitter(model.parts.vocabulary, options)
    if boxes:
        check_explainable(model)

    with tempfile.TemporaryDirectory(prefix="medreport-") as scratch:
        cache = cache or Path(scratch)
        all_studies, split, scored_split = _choose_split(
            _load_studies(source, Path(scratch), classes), split, source
        )
        labels_alone = has_labels_alone(all_studies)
        if labels_alone and model.reads_report(config.model):
            raise MedreportError("This model reads the true report, and these studies have labels alone.")
        studies, notes = _drop_trained_on(all_studies, scored_split, training)
        scoring = replace(
            options.scoring,
            metrics=_choose_metrics(options, labels_alone=labels_alone, has_boxes=boxes is not None),
            splits=(scored_split,),
            baseline=baseline_floor(labels_alone=labels_alone),
            by=tuple(dict.fromkeys(by)),
        )

        # These are checked before any image is read, since predicting can take long.
        is_scored = studies["split"] == scored_split
        annotations = None
        if labels_alone or boxes or classes:
            annotations = Annotations(studies, is_scored, boxes, classes, options.labeller or "rules", device)
            studies = annotations.studies
            notes += annotations.notes
        scored = studies[is_scored]
        for column in scoring.by:
            group_studies(scored, column)
        check_protocols(studies, scoring.protocols, scoring.splits, options.r2gen_min_count, splitter)
        only_clinical = scoring.metrics == ("clinical",)
        labeller = options.load_labeller(
            list(chain(*scored["reports"])), required=only_clinical, device=device
        )

        notes += _model_notes(model, config, scored, search)
        model.to(torch_device)
        pointing = {POINTING: annotations.point(model, scored)} if annotations and boxes else {}
        predictions = predict(
            model,
            scored,
            config.train.views,
            search,
            cache,
            _BATCH_SIZE,
            likelihood=scoring.needs_likelihoods,
            # With no context at hand, other images would only repeat the shuffled floor, at twice the cost.
            context_floors=not labels_alone or not set(source_columns(config.context)).isdisjoint(scored),
        )
        reports = predictions["prediction"].map(model.vocabulary.for_reading)
        predictions = predictions.assign(prediction=reports, **pointing)
        if labels_alone:
            predictions = predictions.drop(columns=["teacher_forced", PRIOR_COPY], errors="ignore")
        if warning := collapse_warning(list(predictions["prediction"]), list(predictions["reference"])):
            log.warning("%s", warning)

        if annotations and labels_alone:
            floors = label_floors(annotations.labeller, len(scored))
        else:
            floors = report_floors(model, config, scored, studies[~is_scored], splitter, neighbours, cache)

    runs = {"model": predictions} | {
        name: predictions[["id", "reference"]].assign(prediction=floor.reports, cut_off=False)
        for name, floor in floors.items()
        if floor.reports
    }
    results = score_runs(
        {(name, 0, scored_split): table for name, table in runs.items()},
        studies,
        scoring,
        labeller=(options.labeller or "rules") if labeller else "none",
        r2gen_max_length=options.r2gen_max_length,
        r2gen_min_count=options.r2gen_min_count,
        splitter=splitter,
    )
    notes += [*(floor.note for floor in floors.values()), *left_out_notes(results)]
    if labels_alone:
        notes += _absent_class_notes(results)
    return Evaluation(
        results=results.assign(split=split),
        predictions=_with_study_columns(predictions, scored, scoring.by),
        notes=notes,
        overlapping=len(all_studies) - len(studies),
        synthetic=recognise(studies) == "demo",
        metrics=scoring.metrics,
        by=scoring.by,
        labels_alone=labels_alone,
    )


def _absent_class_notes(results: pd.DataFrame) -> list[str]:
    """Returns a sentence on the classes that the data labels and no scored study has, if there are any."""
    support = results.query("experiment == 'model' and subset == 'all' and metric == 'clinical_support'")
    if absent := list(support.loc[support["value"] == 0, "class"]):
        return [f"No scored study has {join_with_and(absent)}, so each counts as 0 in the macro F1."]
    return []


def _choose_metrics(options: Options, *, labels_alone: bool, has_boxes: bool) -> tuple[str, ...]:
    """Returns the metrics that were asked for, or else those that suit the studies, with any for boxes."""
    metrics = _LABEL_METRICS if labels_alone and not options.requested_names else options.scoring.metrics
    if labels_alone and not any(get_metric(name).scores_labels for name in metrics):
        raise MedreportError(
            f"The studies have labels and no reports, so they cannot give {join_with_and(metrics)}."
        )
    if "pointing_accuracy" in metrics and not has_boxes:
        raise MedreportError("pointing_accuracy needs boxes. Name their table with --boxes.")
    return tuple(dict.fromkeys([*metrics, *["pointing_accuracy"] * has_boxes]))


def _choose_split(studies: pd.DataFrame, split: str | None, source: Path) -> tuple[pd.DataFrame, str, Any]:
    """Returns the studies, the split's name for the user, and the value of `split` in the scored rows."""
    is_unsplit = has_labels_alone(studies) and set(studies["split"]) == {EXTRA_SPLIT}
    split = split or ("all" if is_unsplit else "test")
    if split == "all":
        return studies.assign(split="test"), split, "test"
    if not (studies["split"] == split).any():
        raise MedreportError(f"{source} has no {split} split. Choose another, or --split all.")
    return studies, split, split


def _with_study_columns(predictions: pd.DataFrame, scored: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Adds the columns by which `medreport compare` can resample the patients and divide the studies."""
    columns = ["patient", *by]
    if has_labels_alone(scored):  # A table with reports may have long texts in its other columns.
        columns += list(scored.columns.difference([*RESERVED_COLUMNS, UNCERTAIN_LABELS]))
    return predictions.assign(
        **{column: list(scored[column]) for column in columns if column not in predictions}
    )


def _load_studies(source: Path, scratch: Path, classes: Mapping[str, str]) -> pd.DataFrame:
    """Returns the studies of a studies table, or of raw data, which is ingested into the folder `scratch`."""
    if source.is_file() and is_studies_table(source):
        return read_studies(source)
    if not source.exists():
        raise MedreportError(f"{source} does not exist.")
    advice = "To set how it is read, or to keep the lists named here, run `medreport ingest` on it first."
    try:
        summary = ingest(
            Source(str(source), classes=dict(classes)), scratch / "studies.parquet", check_classes=False
        )
    except MedreportError as error:
        raise MedreportError(f"{error}\n{advice}") from None
    log.info("%s\n%s", summary, advice)
    return read_studies(scratch / "studies.parquet")


def _choose_splitter(vocabulary: Vocabulary, options: Options) -> Splitter | None:
    """Returns the splitter of the scores. By default that is the model's, which it is then given back."""
    if not isinstance(vocabulary, WrittenVocabulary) or vocabulary.splitting == "written":
        return options.splitter
    if options.words == "auto" and file_of(vocabulary.splitting):
        raise MedreportError(
            "This model's words were split by a function of its author's, which its folder does not hold. "
            "Name it with --words FILE.py:name, or score by the protocol's own words with --words written."
        )
    if options.words == "auto":
        vocabulary.splitter = get_splitter(vocabulary.splitting)
        return vocabulary.splitter
    if options.words.rpartition(":")[2] == vocabulary.splitting.rpartition(":")[2]:
        vocabulary.splitter = options.splitter
    return options.splitter


def _drop_trained_on(
    studies: pd.DataFrame, split: str, training: TrainingSet
) -> tuple[pd.DataFrame, list[str]]:
    """Returns the studies without those of `split` that the model was trained on, and notes about them."""
    is_scored = studies["split"] == split
    overlap = find_overlap(studies, is_scored, training)
    notes = [*overlap_notes(overlap, training), *studies.attrs.get("notes", ())]
    if overlap.either[is_scored].all():
        raise MedreportError(f"No study is left to test the model on. {notes[0]} Choose other studies.")
    return studies[~overlap.either], notes


def _model_notes(model: Method, config: RunConfig, studies: pd.DataFrame, search: Search) -> list[str]:
    """Returns what a reader must know about the model to weigh its scores on these studies."""
    notes = []
    if (
        isinstance(model.vocabulary, Vocabulary)
        and model.is_autoregressive()
        and not has_labels_alone(studies)
    ):
        vocabulary = model.vocabulary
        words = pd.Series(
            [word for report in chain(*studies["reports"]) for word in vocabulary.split(report)]
        )
        coverage = words[words != "."].isin(vocabulary.tokens[len(SPECIALS) :]).mean()
        notes.append(f"model: its vocabulary covers {coverage:.1%} of the references' words.")
    if config.context:
        notes.append(f"model: it also reads {', '.join(source_columns(config.context))}.")
    if model.reads_report(config.model):
        notes.append("model: it reads the true report and no image, so its scores are a ceiling.")
    if model.can_draw() and search.strategy != "beam":
        notes.append(f"model: its reports are decoded by {STRATEGY_TITLES[search.strategy]}.")
    return notes
