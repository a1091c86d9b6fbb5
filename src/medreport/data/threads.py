"""Maps functions in threads, for many small file operations and for reading batches ahead of a GPU."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from medreport.progress import progress

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 8
_ITEMS_PER_TASK = 32  # A task costs more than a cached read does.


def thread_map(function: Callable[[T], R], items: Sequence[T], title: str) -> Iterator[R]:
    """Yields `function(item)` in order, using threads and a progress bar.

    It runs a few hundred items ahead.
    """

    def run_task(start: int) -> list[R]:
        return [function(item) for item in items[start : start + _ITEMS_PER_TASK]]

    starts = range(0, len(items), _ITEMS_PER_TASK)
    with (
        ThreadPoolExecutor(_THREADS) as pool,
        progress(None, title, "files", total=len(items)) as bar,
    ):
        for first in range(0, len(starts), _THREADS):
            results = list(
                itertools.chain.from_iterable(pool.map(run_task, starts[first : first + _THREADS]))
            )
            bar.update(len(results))
            yield from results


def prefetch_map(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Yields `function(item)` in order, while `workers` threads compute the next results."""
    items = iter(items)
    with ThreadPoolExecutor(workers) as pool:
        pending = deque(pool.submit(function, item) for item in itertools.islice(items, workers))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(function, item) for item in itertools.islice(items, 1))
            yield result
