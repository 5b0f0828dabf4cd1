"""Time rivals in turn, so that a drifting machine slows them all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, median, stdev
from typing import NamedTuple

import torch


class Figure(NamedTuple):
    median: float
    low: float
    high: float

    @staticmethod
    def of(values: Sequence[float]) -> "Figure":
        return Figure(median(values), min(values), max(values))


class Mean(Figure):
    """In the median's place, with one standard error either way."""

    @staticmethod
    def of(values: Sequence[float]) -> "Mean":
        mean, error = fmean(values), stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0
        return Mean(mean, mean - error, mean + error)


Figures = dict[str, Figure]  # by a name that ends in its unit


def in_turn(rivals: Mapping[str, Callable[[], object]], rounds: int = 7, calls: int = 1) -> dict[str, list[float]]:
    """Each rival's seconds a call in each round, after one round that warms up.

    On one thread of a CPU they are the process's own, so that other programs do not count.
    """
    is_serial = torch.get_num_threads() == 1 and not torch.cuda.is_initialized()
    clock = time.process_time if is_serial else time.perf_counter
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, work in rivals.items():
            start = clock()
            for _ in range(calls):
                work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name].append((clock() - start) / calls)
    return {name: values[1:] for name, values in seconds.items()}


def beside(peer: str, seconds: Mapping[str, Sequence[float]]) -> Figures:
    """Everyone's milliseconds, and the others' speed against the peer's in the same round."""
    figures = {f"{name}, ms": Figure.of([1e3 * value for value in values]) for name, values in seconds.items()}
    for name, values in seconds.items():
        if name != peer:
            figures[f"{name}, x {peer}"] = Figure.of([a / b for a, b in zip(seconds[peer], values, strict=True)])
    return figures
