"""The tutorial's tanks, from raw logs and with default settings, beside ARX with MPC and a PI controller."""

import runpy
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import numpy as np
from torch import Tensor

import metamodel
from metamodel.meta_model import MetaModel

from .arx import Arx, ArxController
from .timing import Figures, Mean

TANKS = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "tanks.py"))
COLUMNS = {"obs": ["temperature"], "action": ["heater"], "exogenous": ["ambient"], "episode": "run", "time": "time"}
SEEDS, AHEAD = (301, 302, 303), 20
Log = dict[str, np.ndarray]


def tanks() -> Figures:
    """Heated tanks: errors in K over three units of each range, and 3 training seeds"""
    by_seed = defaultdict(list)
    for seed in SEEDS:
        with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            TANKS["write_logs"](Path(folder, "logs"))
            start = time.perf_counter()
            model = metamodel.train(
                Path(folder, "run"), data=Path(folder, "logs"), columns=COLUMNS, seed=seed, quiet=True
            )
            assert isinstance(model, MetaModel)
            measured = {"training, s": [time.perf_counter() - start]} | _measured(model, seed)
        for name, values in measured.items():
            by_seed[name].append(median(values) if name == "a decision, ms" else fmean(values))
    return {name: Mean.of(values) for name, values in sorted(by_seed.items())}


def _measured(model: MetaModel, seed: int) -> dict[str, list[float]]:
    measured = defaultdict(list)
    for where, units in (("in range", TANKS["IN_RANGE"]), ("out of range", TANKS["OUT_OF_RANGE"])):
        for number, unit in enumerate(units):
            log, later = (TANKS["logged"](unit, 100 * seed + 10 * number + each, 301) for each in range(2))
            arx = Arx(log["temperature"], log["heater"], log["ambient"])
            controllers = {"PI": TANKS["pi_controller"](), "ARX + MPC": ArxController(arx, TANKS["LIMIT"])}
            for rows in (300, 50):
                controllers[f"ours, {rows} rows"] = _agent(model, log, rows, measured["a decision, ms"])
            for name, controller in controllers.items():
                true = TANKS["run"](unit, controller, seed=seed + number)["true"]
                error, is_settled = abs(true - TANKS["GOALS"]), np.arange(len(true)) % 60 >= 40
                measured[f"error, {where}: {name}"].append(error.mean())
                measured[f"settled error, {where}: {name}"].append(error[is_settled].mean())
                measured[f"steps over the limit, {where}: {name}"].append((true > TANKS["LIMIT"]).sum())
            for name, value in _predictions(model, arx, log, later).items():
                measured[name.replace(":", f", {where}:")].append(value)
    return measured


def _context(log: Log, rows: int) -> Log:
    readings = {"obs": log["temperature"][:rows], "next_obs": log["temperature"][1 : rows + 1]}
    return readings | {"action": log["heater"][:rows], "exogenous": log["ambient"][:rows]}


def _tracking(obs: Tensor, action: Tensor, next_obs: Tensor, goal: Tensor) -> Tensor:
    return -(next_obs - goal).square().sum(-1)


def _agent(model: MetaModel, log: Log, rows: int, milliseconds: list[float]) -> Callable[[float, float, float], float]:
    """It observes as it goes."""
    agent = model.agent(model.condition(**_context(log, rows)), reward=_tracking, limits={0: (None, TANKS["LIMIT"])})
    last: list = []

    def control(temperature: float, ambient: float, goal: float) -> float:
        if last:
            agent.observe(last[0], last[1], None, [temperature])
        start = time.perf_counter()
        last[:] = [temperature], agent.act([temperature], goal=[goal], exogenous=[ambient])
        milliseconds.append(1e3 * (time.perf_counter() - start))
        return last[1][0]

    return control


def _predictions(model: MetaModel, arx: Arx, log: Log, later: Log) -> dict[str, float]:
    """Root mean squared errors `AHEAD` steps on, given the ambient temperature."""
    starts = np.arange(30, 300 - AHEAD, 5)
    ahead, behind = starts[:, None] + np.arange(AHEAD), starts[:, None] + np.arange(-30, 0)
    obs, action, ambient = (later[name][:, None] for name in ("temperature", "heater", "ambient"))
    past = {"obs": obs[behind], "action": action[behind], "exogenous": ambient[behind]}
    path = model.condition(**_context(log, 300)).rollout(
        obs[starts], action[ahead], exogenous=ambient[ahead], past=past
    )
    mean, low, high = (part[:, -1, 0].numpy() for part in path[:3])
    true = obs[starts + AHEAD, 0]
    linear = [
        arx.rollout(obs[: t + 1, 0], action[:t, 0], action[rows, 0], ambient[rows, 0])[-1]
        for t, rows in zip(starts, ahead, strict=True)
    ]
    return {
        "20-step error: ours": np.sqrt(np.mean((mean - true) ** 2)),
        "20-step error: ARX": np.sqrt(np.mean((linear - true) ** 2)),
        "share in the 90% band: ours": np.mean((low <= true) & (true <= high)),
    }
