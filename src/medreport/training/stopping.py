"""Holds back SIGTERM and Ctrl-C until a checkpoint is written, and then lets them take their course."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class HeldSignals:
    """A second Ctrl-C is not held."""

    def __init__(self) -> None:
        self.waiting = 0  # the signal's number
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._before[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, kind: type | None = None, *_: object) -> None:
        number, self.waiting = self.waiting, 0
        while self._before:
            signal.signal(*self._before.popitem())
        if number and not kind:
            signal.raise_signal(number)

    def release(self) -> None:
        """It returns only if no signal waits, or if its handler lets the program go on."""
        if self.waiting:
            self.__exit__()
            self.__enter__()

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Nothing is held inside."""
        self.__exit__()
        yield
        self.__enter__()

    def _hold(self, number: int, _: object) -> None:
        if self.waiting == number == signal.SIGINT:
            self.release()
        else:
            self.waiting = number
