"""Places values along an axis in percent, so that a chart takes any width and its text keeps its size."""

from collections.abc import Iterable

from matplotlib.ticker import MaxNLocator


class Axis:
    """From round number to round number, around every value that is not None."""

    def __init__(self, values: Iterable[float | None], steps: int = 4, *, whole: bool = False) -> None:
        known = [value for value in values if value is not None] or [0]
        low, high = min(known), max(known)
        if high - low < 1e-4:
            high = low + (1 if whole else 0.1)
        ticks = MaxNLocator(steps, steps=[1, 2, 2.5, 5, 10], integer=whole).tick_values(low, high)
        self._low, self._high = ticks[0], ticks[-1]
        self.ticks = [(self.at(tick), f"{round(tick, 10):zg}") for tick in ticks]

    def holds(self, *values: float | None) -> bool:
        return all(value is None or 0 <= self.at(value) <= 100 for value in values)

    def at(self, value: float) -> float:
        return round(float(100 * (value - self._low) / (self._high - self._low)), 2)


class RootAxis(Axis):
    """From 0 to 1 by the square root, which spreads out small probabilities."""

    def __init__(self) -> None:
        self.ticks = [(self.at(tick), f"{tick:g}") for tick in (0, 0.25, 1)]

    def at(self, value: float) -> float:
        return round(100 * value**0.5, 2)
