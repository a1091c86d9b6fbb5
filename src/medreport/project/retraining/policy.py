"""The `retrain` section of `params.yaml`."""

import re
import zoneinfo
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal, get_args

from cronsim import CronSim, CronSimError

from medreport.errors import MedreportError
from medreport.settings import Range, Share

Floor = Literal["shuffled", "constant", "nearest_neighbour"]
Language = Literal["bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider"]
Clinical = Literal[
    "clinical_f1_micro", "clinical_f1_macro", "clinical_f1_example", "clinical_f1_macro_hedged"
]


@dataclass(frozen=True)
class Retrain:
    experiment: str = "token_mixer"
    cron: str = "0 2 * * 0"
    timezone: str = "UTC"
    model: str | None = None  # its name in the registry; null: the data set's
    promotion_share: Annotated[float, Range(0.001, 0.5)] = 0.1  # of the training and validation patients
    metric: Language = "cider"  # of the paired test
    alpha: Annotated[float, Range(0.001, 0.5)] = 0.05
    clinical: Clinical = "clinical_f1_macro"
    tolerance: Share = 0.0  # how far clinical F1 may fall
    floors: tuple[Floor, ...] = get_args(Floor)  # that the first champion must beat

    def __post_init__(self) -> None:
        _check_cron(self.cron)
        try:
            zoneinfo.ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise MedreportError(
                f"timezone {self.timezone!r} is unknown. Use a name such as UTC or Europe/Berlin."
            ) from None
        if self.model is not None:
            check_registry_name("model", self.model)


def check_registry_name(what: str, name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise MedreportError(f"{what} {name!r} may hold only letters, digits, _, . and -.")


def _check_cron(cron: str) -> None:
    fields = cron.split()
    try:
        if len(fields) not in (5, 6):
            raise CronSimError("Wrong number of fields")
        # Prefect reads a sixth field as seconds, which cronsim takes first.
        next(CronSim(" ".join(fields[5:] + fields[:5]), datetime(2000, 1, 1)))
    except (CronSimError, StopIteration) as error:
        raise MedreportError(
            f"cron {cron!r} cannot be used ({str(error).lower() or 'it never comes'}). "
            'Give minute, hour, day, month and weekday, as in "0 2 * * 0".'
        ) from None
