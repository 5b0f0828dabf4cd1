"""`python -m benchmarks`: ours and the peer in turn, as medians with their range. Use an idle machine."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # before any library can import Ray

import torch
import tyro

import metamodel
from metamodel.collect.dataset import Dataset
from metamodel.storage import read_json, write_json
from metamodel.study.source import source_version

from . import (
    adapting,
    ensemble,
    fitting,
    growth,
    jobs,
    plants,
    rates,
    rigs,
    robot,
    scratch,
    searching,
    simulators,
    steps,
    trained,
)
from .timing import Figures, Mean


def main(
    run: Path = Path("runs/hopper_param"),
    only: tuple[str, ...] = (),
    threads: int = 2,
    device: str = "cpu",
    out: Path | None = None,
    suffix: str = "",
    rig_logs: Path | None = None,
) -> None:
    """Run the benchmarks.

    Args:
        run: A finished run, for the benchmarks that need a trained model.
        only: Names of benchmarks, which are those of their functions. All if not given.
        threads: Torch threads, for ours and the peer alike.
        device: Where scoring, training and rates run.
        out: A JSON file to put the figures in, beside those of other benchmarks that it holds.
        suffix: Added to their names there, to keep those of several runs apart.
        rig_logs: A folder with the public logs of real rigs. Without it, `rigs` is left out.
    """
    place = torch.device(device)
    of_a_run = [trained.planning, trained.precision, trained.lending, fitting.fitting]
    of_a_run += [adapting.faults, adapting.predicting, adapting.changing, adapting.costing, growth.growing]
    suite: dict[Callable[..., Figures], Callable[[], tuple]] = {
        **dict.fromkeys((ensemble.scoring, ensemble.training), lambda: (place,)),
        **dict.fromkeys((simulators.simulating, robot.husky, plants.tanks), tuple),
        **dict.fromkeys((jobs.main_job, jobs.own_pendulum, scratch.scratch), tuple),
        rates.rates: lambda: (metamodel.load(run, place),),
        **dict.fromkeys((steps.steps, searching.searching), lambda: (metamodel.load(run),)),
        **dict.fromkeys(of_a_run, partial(_open, run)),
    }
    if rig_logs:
        suite[rigs.rigs] = lambda: (rig_logs.resolve(),)
    if unknown := {*only} - {benchmark.__name__ for benchmark in suite}:
        raise SystemExit(f"error: no benchmark is named {min(unknown)}")
    for benchmark, arguments in suite.items():
        if only and benchmark.__name__ not in only:
            continue
        print(f"\n{benchmark.__doc__}", flush=True)
        torch.set_num_threads(threads)
        figures = benchmark(*arguments())
        for name, figure in figures.items():
            print(f"  {name:<52}{figure.median:>10.4g}  ({figure.low:.4g} to {figure.high:.4g})")
        rounded = {name: [float(f"{value:.4g}") for value in figure] for name, figure in figures.items()}
        are_means = all(isinstance(figure, Mean) for figure in figures.values())
        if out:
            stored = read_json(out, "benchmarks") if out.exists() else {}
            entry = {"title": benchmark.__doc__, "means": are_means, "commit": source_version(), "figures": rounded}
            write_json(out, stored | {benchmark.__name__ + suffix: entry})


def _open(run: Path) -> tuple:
    model = metamodel.load(run)
    dataset = Dataset(model.config)
    if dataset.missing():
        raise metamodel.MetamodelError(f"the data of {run} is no longer in the cache; `metamodel evaluate` collects it")
    return model, dataset


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except metamodel.MetamodelError as error:
        raise SystemExit(f"error: {error}") from None
