"""Work in threads: many small file operations, and batches ahead of an accelerator."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 8
_CHUNK = 32  # items to a task, since a task costs more than a cached read


def threaded(function: Callable[[T], R], items: Sequence[T], title: str) -> Iterator[R]:
    """`map` in threads with a progress bar. It works only a few hundred items ahead of its caller."""

    def chunk(start: int) -> list[R]:
        return [function(item) for item in items[start : start + _CHUNK]]

    starts = range(0, len(items), _CHUNK)
    with (
        ThreadPoolExecutor(_THREADS) as pool,
        tqdm(desc=title, total=len(items), unit="file", disable=None, delay=1) as progress,
    ):
        for first in range(0, len(starts), _THREADS):
            results = list(itertools.chain.from_iterable(pool.map(chunk, starts[first : first + _THREADS])))
            progress.update(len(results))
            yield from results


def worked_ahead(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`map`, with so many items in the making while the caller uses one."""
    items = iter(items)
    with ThreadPoolExecutor(workers) as pool:
        coming = deque(pool.submit(function, item) for item in itertools.islice(items, workers))
        while coming:
            result = coming.popleft().result()
            coming.extend(pool.submit(function, item) for item in itertools.islice(items, 1))
            yield result
