"""Whether a user's logs come from the tasks that they are about to be scored in. Nothing is learned from this."""

import numpy as np
import torch
from scipy.optimize import minimize

from ..collect.benchmark import Benchmark
from ..collect.simulators import Simulators
from ..data.doubts import doubt
from ..data.logs import Logs, Transitions
from ..envs import Family
from ..envs.faulty_family import FaultyFamily
from ..envs.tasks import draw_tasks
from ..errors import MetamodelError
from ..seeds import numpy_rng

TASKS, ROWS, CANDIDATES = 3, 24, 12  # of the logs; and of each of the family's ranges
TOLERANCE = 0.2  # of the logged rewards' spread
OTHER_ENDINGS = 0.1  # the share of episodes that may end against the rule, as by rounding
REMEDY = "Train without --env, or with a family or task ranges that match the logs"
REFINED_NUMBERS = 3  # a task of up to so many is searched for between the candidates too


def check_agreement(source: str, name: str, logs: Logs, benchmark: Benchmark) -> None:
    """Refuses logs with other terminations or rewards, since the scores would be those of another task."""
    family, rows = benchmark.family, logs.data
    if family.alive_between is not None:
        fallen, falling = torch.zeros(2, rows.size, dtype=torch.bool)
        for column, (low, high) in family.alive_between.items():
            reached = rows.next_obs[:, column]
            ahead = reached + 2 * (reached - rows.obs[:, column])  # a log may stop one step short of the fall
            fallen |= (reached <= low) | (reached >= high)
            falling |= (ahead <= low) | (ahead >= high)
        count = int(torch.where(rows.terminated, ~(fallen | falling), fallen).sum())
        fault = f"{count:,} rows end, or fail to end, against {name}'s rule of termination"
        if count > OTHER_ENDINGS * len(logs.episodes[0]):
            raise MetamodelError(f"{source}: {fault}. Check their flags, where a time limit is truncated. {REMEDY}")
        if count:
            doubt(source, fault)

    if isinstance(family, FaultyFamily):
        return doubt(
            source, f"the rewards could not be checked, since {name}'s observations do not show its whole state"
        )
    if not hasattr(family.make(family.unpack(benchmark.tasks["train"][0])).unwrapped, "set_observation"):
        return doubt(source, f"the rewards could not be checked, since {name}'s environment has no set_observation")
    ranges = [
        (split, within)
        for split in (benchmark.split, *family.splits.values())
        for within in ("train", *split.test_ranges)
    ]
    candidates = np.unique(
        [draw_tasks(family, s, CANDIDATES, numpy_rng(within), within) for s, within in ranges], axis=0
    )
    errors = []
    for task in np.unique(np.linspace(0, logs.task_count - 1, TASKS).round()):
        rows = logs.task(int(task))
        spaced = rows.rows(torch.linspace(0, rows.size - 1, ROWS).long())
        errors.append(_least_error(family, np.concatenate(list(candidates)), spaced))
    if (error := np.median(errors)) > TOLERANCE * float(logs.data.reward.std()):
        raise MetamodelError(
            f"{source}: the rewards differ from {name}'s by about {error:.2g} a step, in any task of its ranges. "
            + REMEDY
        )


def _least_error(family: Family, candidates: np.ndarray, rows: Transitions) -> float:
    """The mean error of the rewards, when the logged steps are taken again in the task that suits them best."""

    def error(task: np.ndarray) -> float:
        simulators, errors = Simulators(family, task[None]), []
        simulators.reset(0, 0)
        for obs, action, reward in zip(*rows[:3], strict=True):
            simulators.envs[0].env.unwrapped.set_observation(obs.numpy().copy())  # type: ignore[attr-defined]
            errors.append(abs(simulators.step(action[None]).reward.item() - reward.item()))
        return float(np.mean(errors))

    best = min(candidates, key=error)
    if len(best) > REFINED_NUMBERS:
        return error(best)
    low, high = candidates.min(0), candidates.max(0)
    simplex = np.vstack([best, best + np.diag(np.where(2 * best < low + high, 0.2, -0.2) * (high - low))])
    options = {"maxfev": 50, "initial_simplex": simplex}
    return minimize(error, best, method="Nelder-Mead", bounds=[*zip(low, high, strict=True)], options=options).fun
