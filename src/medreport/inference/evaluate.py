"""Scores a model on any data set, beside its floors, with the pipeline's own prediction step and scorer."""

import logging
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from medreport.data.context import OTHER_IMAGES, PRIOR_COPY, source_columns
from medreport.data.ingest import ingest
from medreport.data.public_data import recognise
from medreport.data.source import Source
from medreport.data.studies import is_studies_table, read_studies
from medreport.data.vocabulary import SPECIALS, Vocabulary, WrittenVocabulary
from medreport.data.words import Splitter, get_splitter
from medreport.decoding.config import STRATEGY_TITLES
from medreport.errors import MedreportError
from medreport.inference.search_options import with_options
from medreport.inference.training_overlap import TrainingSet, find_overlap, overlap_notes
from medreport.methods.base import Method, Parts, TrainingData
from medreport.methods.constant import ConstantSettings, best_of_commonest
from medreport.methods.nearest_neighbour import NearestNeighbour, NoSettings
from medreport.metrics.diversity import collapse_warning
from medreport.metrics.evaluation.left_out import left_out_notes
from medreport.metrics.evaluation.results import check_protocols, score_runs
from medreport.metrics.objective import SELECTION_METRICS, language_score
from medreport.metrics.registry import DEFAULT_METRICS, shown_scores
from medreport.metrics.standalone import Options
from medreport.plugins import file_of
from medreport.settings import unknown
from medreport.training.config import HardwareConfig, RunConfig
from medreport.training.data_origin import Origin
from medreport.training.hardware import select_device
from medreport.training.loaders import make_model_loader
from medreport.training.model_folder import load_model
from medreport.training.predict import predict

log = logging.getLogger(__name__)

_SPLITS = ("val", "test", "all")
_BATCH_SIZE = 32
_MAX_SELECTION_STUDIES = 2000  # The constant report is chosen on at most this many studies.
_UNTITLED_SCORES = ("token_f1_frequent", "token_f1_infrequent", "distinct")  # The summary shows these too.
_FREQUENT_WORDS = "top 1/8"  # The summary's token F1 calls this share of the training vocabulary frequent.
# These floors are not runs of their own. Their scores are among the model's, with their name as a suffix.
_DERIVED_FLOORS = {
    "shuffled": "the model's own reports, dealt out among the studies at random.",
    OTHER_IMAGES: "the model, with each study's own context and another study's images.",
    PRIOR_COPY: "the prior study's report, or else the commonest training report.",
}


class Evaluation(NamedTuple):
    """The scores of a model and of its floors on one split."""

    results: pd.DataFrame  # It is like results.csv, for `model`, `constant` and `nearest_neighbour`.
    predictions: pd.DataFrame  # These are the model's.
    notes: list[str]  # These must be shown beside the scores.
    overlapping: int = 0  # This many studies were not scored, since the model was trained on them.
    synthetic: bool = False


def evaluate_model(
    folder: Path,
    source: Path,
    options: Options,
    *,
    split: str = "test",
    strategy: str | None = None,
    neighbours: int = 5000,
    device: str = "auto",
    cache: Path | None = None,
    training: TrainingSet | None = None,
) -> Evaluation:
    """Scores the model in `folder` on a studies table, or on anything that ingest reads with no options.

    The studies take the place of the `references`, `train` and `sections` of `options`. The nearest neighbour
    is sought among at most `neighbours` training studies. `cache` keeps image features.

    The studies that the model was trained on are left out. By default, its folder says which they are.
    """
    if split not in _SPLITS:
        raise unknown("split", split, _SPLITS)
    if neighbours < 0:
        raise MedreportError(f"--neighbours must be at least 0, not {neighbours}.")
    scored_split: Any = "test" if split == "all" else split
    scoring = replace(options.scoring, splits=(scored_split,), baseline="constant")
    training = training or TrainingSet(Origin.load(folder))
    torch_device = select_device(HardwareConfig(device))
    model, config = load_model(folder)
    search = with_options(config.train.search, model, strategy)
    splitter = _choose_splitter(model.parts.vocabulary, options)

    with tempfile.TemporaryDirectory(prefix="medreport-") as scratch:
        cache = cache or Path(scratch)
        all_studies = _load_studies(source, Path(scratch))
        if split == "all":
            all_studies["split"] = scored_split
        if not (all_studies["split"] == scored_split).any():
            raise MedreportError(f"{source} has no {split} split. Choose another, or --split all.")
        studies, notes = _drop_trained_on(all_studies, scored_split, training)
        scored = studies[studies["split"] == scored_split]
        unscored = studies[studies["split"] != scored_split]

        # These are checked before any image is read, since predicting can take long.
        check_protocols(studies, scoring.protocols, scoring.splits, options.r2gen_min_count, splitter)
        only_clinical = scoring.metrics == ("clinical",)
        labeller = options.load_labeller(
            list(chain(*scored["reports"])), required=only_clinical, device=device
        )

        notes += _model_notes(model, config, scored)
        if model.can_draw() and search.strategy != "beam":
            notes.append(f"model: its reports are decoded by {STRATEGY_TITLES[search.strategy]}.")
        predictions = predict(
            model.to(torch_device),
            scored,
            config.train.views,
            search,
            cache,
            _BATCH_SIZE,
            likelihood=scoring.needs_likelihoods,
        )
        if warning := collapse_warning(list(predictions["prediction"]), list(predictions["reference"])):
            log.warning("%s", warning)

        report, constant_note = _choose_constant_report(scored, unscored, config, splitter)
        constant = predictions[["id", "reference"]].assign(prediction=report, cut_off=False)
        runs = {"model": predictions, "constant": constant}
        train = studies[studies["split"] == "train"]
        retrieved, neighbour_note = _predict_nearest_neighbour(
            model, config, scored, train, neighbours, cache
        )
        if retrieved is not None:
            runs["nearest_neighbour"] = retrieved
        notes += [constant_note, neighbour_note]

    runs = {
        name: table.assign(prediction=table["prediction"].map(model.vocabulary.for_reading))
        for name, table in runs.items()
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
    return Evaluation(
        results=results.assign(split=split),
        predictions=runs["model"],
        notes=[*notes, *left_out_notes(results)],
        overlapping=len(all_studies) - len(studies),
        synthetic=recognise(studies) == "demo",
    )


def summarise_evaluation(evaluation: Evaluation, metrics: Sequence[str] = DEFAULT_METRICS) -> dict[str, Any]:
    """Returns the summary that `--json` prints.

    Its `scores` has an entry for the model and for each floor, which gives each score's value and interval.
    """
    results = evaluation.results
    headline = results[(results["subset"] == "all") & results["class"].isin(["", _FREQUENT_WORDS])]
    rows = {(row.experiment, row.metric): row for row in headline.itertuples()}

    def scores_of(experiment: str, suffix: str = "") -> dict[str, dict[str, float]]:
        return {
            metric: _value_and_interval(rows[experiment, metric + suffix])
            for metric in (*shown_scores(metrics), *_UNTITLED_SCORES)
            if (experiment, metric + suffix) in rows
        }

    scores = {name: scores_of(name) for name in ("model", "constant", "nearest_neighbour")}
    scores |= {floor: scores_of("model", f"_{floor}") for floor in _DERIVED_FLOORS}
    for metric, numbers in scores["model"].items():
        for floor in ("constant", *_DERIVED_FLOORS):
            rival = "baseline" if floor == "constant" else floor
            if row := rows.get(("model", f"{metric}_p_vs_{rival}")):
                numbers[f"p_vs_{floor}"] = row.value
    return {
        "split": results["split"].iloc[0],
        "studies": len(evaluation.predictions),
        "studies_left_out": evaluation.overlapping,
        "synthetic": evaluation.synthetic,
        "scores": {name: entry for name, entry in scores.items() if entry},
        "notes": evaluation.notes,
        "signature": results["signature"].iloc[0],
    }


def format_evaluation(evaluation: Evaluation, metrics: Sequence[str] = DEFAULT_METRICS) -> str:
    """Returns the summary as a table with its notes, for the terminal."""
    summary = summarise_evaluation(evaluation, metrics)
    noun = "synthetic studies" if summary["synthetic"] else "studies"
    intervals = ", with 95% intervals in brackets" if evaluation.results["low"].notna().any() else ""
    heading = f"{summary['studies']:,} {noun} (split: {summary['split']}){intervals}."
    return "\n".join([heading, "", summary_table(summary).to_string(), "", *summary_notes(summary)])


def summary_table(summary: dict[str, Any]) -> pd.DataFrame:
    """Returns a summary's scores as text, with a column for the model and one for each floor."""
    cells = {
        name: {metric: _format_score(numbers) for metric, numbers in scores.items()}
        for name, scores in summary["scores"].items()
    }
    return pd.DataFrame(cells).fillna("")


def summary_notes(summary: dict[str, Any]) -> list[str]:
    """Returns the lines that go below a summary's table, the last of which is the signature."""
    scores = summary["scores"]
    notes = [f"{floor}: {meaning}" for floor, meaning in _DERIVED_FLOORS.items() if floor in scores]
    if "token_f1_frequent" in scores["model"]:
        notes.append(f"token_f1: frequent words are the {_FREQUENT_WORDS} of the vocabulary.")
    return [*summary["notes"], *notes, f"Signature: {summary['signature']}"]


def _load_studies(source: Path, scratch: Path) -> pd.DataFrame:
    """Returns the studies of a studies table, or of raw data, which is ingested into the folder `scratch`."""
    if source.is_file() and is_studies_table(source):
        return read_studies(source)
    if not source.exists():
        raise MedreportError(f"{source} does not exist.")
    advice = "To set how it is read, or to keep the lists named here, run `medreport ingest` on it first."
    try:
        summary = ingest(Source(str(source)), scratch / "studies.parquet")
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


def _model_notes(model: Method, config: RunConfig, studies: pd.DataFrame) -> list[str]:
    """Returns what a reader must know about the model to weigh its scores on these studies."""
    notes = []
    if isinstance(model.vocabulary, Vocabulary) and model.is_autoregressive():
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
    return notes


def _choose_constant_report(
    scored: pd.DataFrame, unscored: pd.DataFrame, config: RunConfig, splitter: Splitter | None
) -> tuple[str, str]:
    """Returns the best of the commonest reports, and a note that says where it was chosen.

    It comes from studies that are not scored, if there are any.
    """
    train = unscored[unscored["split"] == "train"]
    val = unscored[unscored["split"] == "val"]
    candidates = next(studies for studies in (train, val, scored) if len(studies))
    selection = next(studies for studies in (val, train, scored) if len(studies))
    metric = config.train.select if config.train.select in SELECTION_METRICS else "bleu4"
    references = list(_sample(selection, _MAX_SELECTION_STUDIES)["reports"])
    best = best_of_commonest(
        chain(*candidates["reports"]),
        ConstantSettings().candidates,
        lambda report: language_score(metric, references, [report] * len(references), splitter),
    )
    if selection is scored:
        chosen_on = "the scored studies themselves, which flatters it"
    else:
        chosen_on = f"the {selection['split'].iloc[0]} split"
    return best, f"constant: one report, chosen by {metric} on {chosen_on}."


def _predict_nearest_neighbour(
    model: Method, config: RunConfig, scored: pd.DataFrame, train: pd.DataFrame, neighbours: int, cache: Path
) -> tuple[pd.DataFrame | None, str]:
    """Returns the training reports that the model's own trunk retrieves, or None if it cannot, and a note."""
    if not model.uses_trunk:
        return None, "nearest_neighbour: left out, since this model has no trunk to search with."
    gallery = _sample(train, neighbours)
    if gallery.empty:
        return None, "nearest_neighbour: left out, since it needs unscored training studies."
    views, search = config.train.views, config.train.search
    parts = Parts(model.parts.vocabulary, config.trunk, {"trunk": model.parts.assets["trunk"]})
    floor = NearestNeighbour(NoSettings(), parts)
    floor.vision = model.vision
    batches = make_model_loader(floor, gallery, views, cache, _BATCH_SIZE, training=True, augment=False)
    floor.prepare(TrainingData(batches, batches, search, _BATCH_SIZE, lambda reports: 0.0, None))
    predictions = predict(floor, scored, views, search, cache, _BATCH_SIZE)
    return predictions, f"nearest_neighbour: among {len(gallery):,} of the {len(train):,} training studies."


def _sample(studies: pd.DataFrame, count: int) -> pd.DataFrame:
    """Returns a seeded sample of at most `count` studies, in their own order."""
    return studies.iloc[np.sort(np.random.default_rng(0).permutation(len(studies))[:count])]


def _value_and_interval(row: Any) -> dict[str, float]:
    numbers = {"value": row.value, "low": row.low, "high": row.high}
    return {key: number for key, number in numbers.items() if not math.isnan(number)}


def _format_score(numbers: dict[str, float]) -> str:
    interval = f" ({numbers['low']:.3f}, {numbers['high']:.3f})" if "low" in numbers else ""
    return f"{numbers['value']:.3f}{interval}"
