"""Free runs on public logs of real rigs, with default settings. docs/plants.md says where the files come from."""

import warnings
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np

import metamodel

from .timing import Figures, Mean

SEEDS = (301, 302, 303)
Record = tuple[np.ndarray, np.ndarray]  # readings and commands


def rigs(folder: Path) -> Figures:
    """Root mean squared error of a free run, and the share of it in the 90% band, over 3 training seeds"""
    figures = defaultdict(list)
    for name, (logs, tests, start, is_relative) in _rigs(folder).items():
        for seed in SEEDS:
            with TemporaryDirectory() as run, warnings.catch_warnings(action="ignore"):
                model = metamodel.train(run, data=[*map(_steps, logs)], seed=seed, quiet=True)
                found = defaultdict(list)
                for context, (y, u) in tests:
                    true, past = y[start + 1 :, 0], {"obs": y[:start], "action": u[:start]}
                    for label, given in (("no context", {}), ("error", _steps(context))):
                        path = model.condition(**given).rollout(y[start], u[start:-1], past=past)
                        mean, low, high = (part[:, 0].numpy() for part in path[:3])
                        found[label].append(np.sqrt(np.mean((mean - true) ** 2)) / (true.std() if is_relative else 1))
                    found["in the band"].append(np.mean((low <= true) & (true <= high)))
            for label in ("error", "no context", "in the band"):
                figures[f"{name}: {label}"].append(fmean(found[label]))
    return {name: Mean.of(values) for name, values in figures.items()}


def _rigs(folder: Path) -> dict[str, tuple[list[Record], list[tuple[Record, Record]], int, bool]]:
    """Of each: the logs; each test's context and record; the row where a run starts; and whether its error is taken
    over the spread of the readings."""

    def record(file: str | Path, readings: list[int], command: int) -> Record:
        table = np.loadtxt(folder / file, delimiter=",", skiprows=1)
        return table[:, readings], table[:, [command]]

    def halves(y: np.ndarray, u: np.ndarray) -> tuple[list[Record], list[tuple[Record, Record]]]:
        return [(y[:500], u[:500])], [((y[:500], u[:500]), (y[500:], u[500:]))]

    runs = [[record(file, [1, 2], 3) for file in sorted(folder.glob(f"tclab/*run_{run}.csv"))] for run in "123"]
    plain, pulses = (record(f"DATA_EMPS{name}_SC.csv", [3], 5) for name in ("", "_PULSES"))
    return {
        "TCLab, K": ([*runs[0], *runs[1]], [*zip(runs[1], runs[2], strict=True)], 50, False),
        "motor, over its spread": (*halves(*record("motor.csv", [1], 0)), 12, True),
        "dryer": (*halves(*np.hsplit(np.loadtxt(folder / "dryer.dat"), 2)[::-1]), 50, False),
        "EMPS, over its spread": ([plain], [(plain, pulses)], 50, True),
    }


def _steps(record: Record) -> dict[str, np.ndarray]:
    return {"obs": record[0][:-1], "action": record[1][:-1], "next_obs": record[0][1:]}
