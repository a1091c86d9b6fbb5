"""What is scored, and how. Changing any of it retrains nothing."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from medreport.errors import MedreportError
from medreport.settings import Natural, Range

Protocol = Literal["strict", "r2gen", "raw"]
Metric = Literal["bleu", "meteor", "rouge_l", "cider", "clinical", "token_f1"]


@dataclass(frozen=True)
class Scoring:
    splits: tuple[Literal["val", "test"], ...] = ("val", "test")
    protocols: tuple[Protocol, ...] = ("strict", "r2gen")
    metrics: tuple[Metric, ...] = get_args(Metric)
    # Draws behind each interval and paired test. 0 leaves both out.
    resamples: Annotated[int, Range(0, 100_000)] = 1000
    # The shuffled floor is the mean of this many shuffles. METEOR, being slow, uses the first. 0: no floor.
    shuffles: Annotated[int, Range(0, 100)] = 3
    # The experiment that every other is tested against, at the same seed.
    baseline: str | None = "baseline"
    # What a labeller's "uncertain" counts as.
    uncertain: Literal["negative", "positive"] = "negative"
    # Columns of the studies table, such as site or sex. Each of their values is scored as a subset.
    by: tuple[str, ...] = ()
    # Seeds the resamples and shuffles.
    seed: Natural = 0

    def __post_init__(self) -> None:
        for name in ("splits", "protocols", "metrics", "by"):
            values = getattr(self, name)
            if not values and name != "by":
                raise MedreportError(f"`{name}` is empty: name at least one.")
            if len(set(values)) < len(values):
                raise MedreportError(f"`{name}` names something twice: {', '.join(values)}.")
        if 0 < self.resamples < 100:
            raise MedreportError(
                "A 95% interval needs at least 100 `resamples`. Use 0 to leave intervals out."
            )
