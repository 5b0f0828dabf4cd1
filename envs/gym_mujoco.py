"""Any Gymnasium MuJoCo environment as a family, by naming the model arrays to scale."""

from collections.abc import Iterator
from copy import copy
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np

from .family import Family, FamilyError, Parameter, Split, Task, flat_spaces, flattened
from .locomotion import scale_physics
from .tasks import check_split, merged

TRIED_STEPS = 10_000  # before a factor is said to change nothing; it may matter in rare contacts alone
HELD_STEPS = 10  # of each random action, to go further than jitter would


class GymMujoco(Family):
    def __init__(self, env_id: str, split: Split) -> None:
        try:
            env = gym.make(env_id)
        except (gym.error.Error, ImportError) as error:
            raise FamilyError(f"cannot make {env_id}: {error}") from error
        with env:
            flat_spaces(flattened(env))
        model = getattr(env.unwrapped, "model", None)
        if not hasattr(model, "body_mass"):
            raise FamilyError(f"{env_id} is not a MuJoCo environment; write a Family class for it")
        if not split.train:
            raise FamilyError(f"name what varies in {env_id}, such as `body_mass = [[0.5, 2.0]]` under [tasks.train]")
        self.env_id = env_id
        self.summary = f"{env_id} with varying {', '.join(split.train)}"
        self.parameters = {name: Parameter(_array_size(model, name), scale=True) for name in sorted(split.train)}
        self.splits = {"ood": split, "paper": Split(split.train, tied=split.tied)}
        self.episode_steps = (env.spec and env.spec.max_episode_steps) or self.episode_steps
        check_split(self, split)
        for name, one, other in _told_apart(split):
            if not _changes_anything(env_id, name, one, other):
                raise FamilyError(
                    f"{name} changes nothing in {env_id}: {TRIED_STEPS:,} steps are the same at factors of "
                    f"{one:g} and {other:g}. Leave it out, or give other ranges"
                )

    def make(self, task: Task) -> gym.Env:
        return _make(self.env_id, task)

    def make_rendering(self, task: Task) -> gym.Env:
        return _make(self.env_id, task, "rgb_array")


def _make(env_id: str, task: Task, render_mode: str | None = None) -> gym.Env:
    env: Any = gym.make(env_id, render_mode=render_mode, max_episode_steps=-1, disable_env_checker=True)
    scale_physics(env.unwrapped.model, task)
    return flattened(env)


def _told_apart(split: Split) -> Iterator[tuple[str, float, float]]:
    """Pairs of factors that the split takes for different tasks: training's ends, and a test's ends against those."""
    tested = merged([box for boxes in split.test_ranges.values() for box in boxes])
    for name, intervals in split.train.items():
        low, high = np.min(intervals), np.max(intervals)
        pairs = [(low, high), *((np.clip(end, low, high), end) for end in np.ravel(tested.get(name, [])))]
        yield from ((name, float(one), float(other)) for one, other in pairs if one != other)


@cache
def _changes_anything(env_id: str, name: str, one: float, other: float) -> bool:
    with _make(env_id, {name: np.array(one)}) as first, _make(env_id, {name: np.array(other)}) as second:
        pairs = zip(_random_steps(first), _random_steps(second), strict=True)
        differs = any(np.abs(ours - theirs).max() > 1e-7 for ours, theirs in pairs)
    return differs


def _random_steps(env: gym.Env) -> Iterator[np.ndarray]:
    """Each one's observation and reward."""
    env.action_space.seed(0)
    terminated = False
    for step in range(TRIED_STEPS):
        if terminated or step % Family.episode_steps == 0:
            env.reset(seed=step)
        if step % HELD_STEPS == 0:
            action = env.action_space.sample()
        obs, reward, terminated, *_ = env.step(action)
        yield np.append(obs, float(reward))


def _array_size(model: Any, name: str) -> int:
    array = getattr(model.opt, name, getattr(model, name, None))
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or not array.any():
        raise FamilyError(
            f"{name!r} is not a MuJoCo model array with something to scale; "
            "try body_mass, body_inertia, geom_friction, dof_damping, actuator_gear or gravity"
        )
    scale_physics(scaled := copy(model), {name: np.full(array.size, 2.0)})
    if not np.allclose(getattr(scaled.opt if hasattr(scaled.opt, name) else scaled, name), 2 * array):
        raise FamilyError(f"MuJoCo derives {name} from other arrays, so scaling it would do nothing")
    return array.size
