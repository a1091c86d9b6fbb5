"""How far an epoch has read its samples, so that a stopped one can go on from there."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Bookmark:
    """The epoch is run again from its start, and the loader skips what it had given."""

    pause: Callable[[], None]  # is called wherever the epoch could be taken up again
    batches: int = 0  # that each of the epoch's shuffles has given
    mapped: list[Any] = field(default_factory=list)  # the values of its one resumable `map`
    shuffles: int = 0  # that have been opened
    reading: bool = False  # any shuffle that is opened from now on belongs to a step, and not to the epoch
