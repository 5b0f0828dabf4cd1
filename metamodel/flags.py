"""The flags of each command."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from .config import Planner, Preset, Quality

Assignments = Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="KEY=VALUE")]


@dataclass(frozen=True, kw_only=True)
class Placed:
    workers: int = 0 if sys.platform == "win32" else min(os.cpu_count() or 1, 8)
    """Ray workers for rollouts; 0 runs them in this process, with the same results."""
    ray_address: str | None = None
    """HOST:PORT of a Ray cluster to use instead."""


@dataclass(frozen=True, kw_only=True)
class Configured(Placed):
    env: str | None = None
    """A family from `metamodel envs`, your own as module:Class, or gym/ID."""
    split: str | None = None
    """`ood` (the default) holds a region of tasks back; `paper` trains on the whole range."""
    preset: Preset | None = None
    """The size of the run; `default` if not given."""
    config: Path | None = None
    """A TOML file of settings, laid over the preset."""
    set: Assignments = field(default_factory=list)
    """One setting, such as model.updates=2000, laid over that file. Repeatable."""


@dataclass(frozen=True, kw_only=True)
class Train(Configured):
    """Collect data, train the meta-model and its policy, evaluate and report. Run it again to resume."""

    out: Path | None = None
    """The run folder; runs/ENV if not given."""
    seed: int | None = None
    """Seeds learning and evaluation; 0 if not given. All seeds share their data."""
    method: str | None = None
    """unicorn-ss (the default), unicorn-sup, focal, corro, csro, supervised or your own module:Class;
    or, always model-free, unicorn-ss-dt, unicorn-sup-dt, focal-dt, prompt-dt or macaw;
    or pooled, the meta-model and its planners with no task vector."""
    model_free: bool = False
    """Train no meta-model: act on the encoder's z alone, as in the paper."""
    quality: Quality | None = None
    """Learn from one checkpoint's worth of the collector's logs; `all` of them if not given."""
    data: Path | None = None
    """Your own logs (a table, or a folder of tables or arrays), or a folder written by `collect`."""
    start: Annotated[Path | None, tyro.conf.arg(name="from", metavar="RUN")] = None
    """A finished run, whose model is fine-tuned on the new data. Needs --out."""
    allow_pickle: bool = False
    """Read pickled files in --data. They can run any code, so trust them first."""
    episodes: int | None = None
    """Draw the learning curve over so many real episodes, in every task out of range."""
    device: str = "cpu"
    """Where the model and the policy learn, such as cuda."""
    tensorboard: bool = False
    """Also write the learning curves for TensorBoard, in OUT/tensorboard."""


@dataclass(frozen=True, kw_only=True)
class Collect(Configured):
    """Write a family's logs, behaviour policies and oracles to a folder."""

    out: Path
    """The folder to write."""
    minari: bool = False
    """Also export the logs as a Minari dataset, in OUT/minari."""


@dataclass(frozen=True, kw_only=True)
class Evaluate(Placed):
    """Score a trained run again, or on new logs, and update its results and report."""

    run: tyro.conf.Positional[Path]
    """A run's folder, or the name of a pretrained model."""
    agent: Annotated[str | None, tyro.conf.arg(metavar="MODULE:MAKE")] = None
    """Also score your own agent, which make(model, context) returns."""
    data: Path | None = None
    """Score its predictions on these logs, beside three baselines. No simulator is needed."""
    allow_pickle: bool = False
    """Read pickled files in --data. They can run any code, so trust them first."""
    planner: Planner | None = None
    """Score this planner alone."""
    episodes: int | None = None
    """Draw the learning curve over so many real episodes, in every task out of range."""
    set: Assignments = field(default_factory=list)
    """Change one setting under adapt, imagination, mpc, guided, gradient or evaluation, or a test range, as in
    tasks.ood.mass=[5,8]. With --data, also one under columns. Needs --out. Repeatable."""
    out: Path | None = None
    """Write the results here and leave the run's own as they are. For a pretrained model, runs/NAME-pretrained."""
    video: bool = False
    """Instead, film one episode in an in-range task and one in a task of each test range."""


@dataclass(frozen=True, kw_only=True)
class Sweep(Placed):
    """Take each task parameter far beyond its training range, and see what gives way. Run it again to resume."""

    run: tyro.conf.Positional[Path]
    """A run's folder, or the name of a pretrained model."""
    out: Path | None = None
    """The sweep's folder; RUN/sweep, or runs/NAME-sweep, if not given."""
    vary: Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="NAME=LOW:HIGH")] = field(
        default_factory=list
    )
    """Sweep this parameter, over this range or, given NAME alone, the usual one. Repeatable; all, if not given."""
    episodes: int = 0
    """Also score an agent that has learned from so many episodes, which takes far longer."""
    points: int = 11
    """About how many values of each parameter."""
    repeats: int = 5
    """Scored episodes at each value."""
    planner: Planner | None = None
    """The run's default planner, if not given."""


@dataclass(frozen=True, kw_only=True)
class Study(Placed):
    """Run a grid of families, methods, seeds and settings, one run a worker. Run it again to resume."""

    file: tyro.conf.Positional[Path]
    """A TOML file, or the name of a shipped study, such as `default`."""
    out: Path | None = None
    """The study's folder; runs/NAME if not given."""
    dry_run: bool = False
    """List the runs with an estimate of their time, and stop."""


@dataclass(frozen=True)
class Report:
    """Write the report.html of a run, a sweep or a study again; or compare several runs, task by task."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """One folder, or several runs or sweeps to compare with the first."""
    out: Path | None = None
    """The comparison's folder; runs/comparison if not given."""


@dataclass(frozen=True)
class Envs:
    """List the task families, their splits and what each declares."""


COMMANDS = {
    "train": Train,
    "evaluate": Evaluate,
    "sweep": Sweep,
    "collect": Collect,
    "study": Study,
    "report": Report,
    "envs": Envs,
}
