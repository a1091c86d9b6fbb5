"""The `retrain` section of `params.yaml`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Retrain:
    experiment: str = "token_mixer"
    cron: str = "0 2 * * 0"
    timezone: str = "UTC"
