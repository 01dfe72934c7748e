"""Samples beside their floor and target, and how they are taken and shown."""

import time
import tracemalloc
from dataclasses import asdict, dataclass, field
from statistics import median

MIB = 1 << 20


@dataclass
class Figure:
    name: str
    unit: str
    samples: list
    floor: list = field(default_factory=list)
    at_most: float | None = None
    """For the ratio of the medians where there is a floor, and else for the median."""
    exactly: int | None = None
    """For every sample."""

    @property
    def ratio(self):
        return median(self.samples) / median(self.floor) if self.floor else None

    @property
    def met(self):
        if self.exactly is not None:
            return set(self.samples) == {self.exactly}
        if self.at_most is not None:
            return (self.ratio if self.floor else median(self.samples)) <= self.at_most
        return None

    @property
    def target(self):
        if self.at_most is not None:
            return f"≤ {self.at_most:g} {'x' if self.floor else self.unit}"
        return "" if self.exactly is None else str(self.exactly)

    def as_json(self):
        medians = {
            "median": median(self.samples),
            "floor_median": median(self.floor) if self.floor else None,
        }
        return {**asdict(self), **medians, "ratio": self.ratio, "met": self.met}


def alternate(rounds, *measurements):
    """A list of samples for each measurement. They take turns, so a busy spell hits them all."""
    turns = [[measure() for measure in measurements] for _ in range(rounds)]
    return [list(samples) for samples in zip(*turns, strict=True)]


def column(samples, name):
    return [sample[name] for sample in samples]


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_mebibytes(work):
    """Of what Python allocates meanwhile."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / MIB
    finally:
        tracemalloc.stop()


def table(figures):
    """Markdown, from pairs of a row's name and a figure."""
    lines = [("Row", "Figure", "Median (range)", "Floor", "Ratio", "Target", "Met"), ("---",) * 7]
    last = None
    for row, figure in figures:
        lines.append(
            (
                f"`{row}`" if row != last else "",
                figure.name,
                _summary(figure.samples, figure.unit),
                _summary(figure.floor, figure.unit),
                f"{figure.ratio:.2f} x" if figure.floor else "",
                figure.target,
                {True: "yes", False: "**no**", None: ""}[figure.met],
            )
        )
        last = row
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _summary(samples, unit):
    if not samples:
        return ""
    low, middle, high = (_number(pick(samples)) for pick in (min, median, max))
    return f"{middle} {unit}".strip() + (f" ({low} to {high})" if low != high else "")


def _number(value):
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"
