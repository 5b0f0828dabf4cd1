"""Families in which every task has a fault. Each keeps only those declarations that the fault leaves true."""

from collections.abc import Callable, Iterable
from functools import partial

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from . import faults
from .family import Family, FamilyError, Symmetry, Task, flattened
from .registry import find_family


class FaultyFamily(Family):
    def __init__(self, sound: Family, wrap: Callable[[gym.Env], gym.Env], symmetries: list[Symmetry]) -> None:
        self.sound, self.wrap, self._symmetries = sound, wrap, symmetries
        self.summary, self.parameters, self.splits = sound.summary, sound.parameters, sound.splits
        self.episode_steps, self.alive_between = sound.episode_steps, sound.alive_between
        self.obs_names, self.released_columns = sound.obs_names, sound.released_columns
        self.memory = sound.memory
        self.shown = list(range(sound.spaces[0].shape[0]))  # which of the sound family's columns are observed

    def make(self, task: Task) -> gym.Env:
        return self.wrap(flattened(self.sound.make(task)))

    def make_rendering(self, task: Task) -> gym.Env:
        return self.wrap(flattened(self.sound.make_rendering(task)))

    def features(self, tasks: np.ndarray) -> np.ndarray:
        return self.sound.features(tasks)

    def symmetries(self) -> list[Symmetry]:
        return self._symmetries

    def posture_cost(self, obs: np.ndarray) -> np.ndarray:
        """0 where it would need a hidden column."""
        whole = np.full((*obs.shape[:-1], *self.sound.spaces[0].shape), np.nan, obs.dtype)
        whole[..., self.shown] = obs
        return np.nan_to_num(self.sound.posture_cost(whole))

    def defines(self, method: str) -> bool:
        if method == "has_fallen":
            return self.sound.defines(method) and len(self.shown) == self.sound.spaces[0].shape[0]
        return super().defines(method)

    def has_fallen(self, obs: np.ndarray) -> np.ndarray:
        return self.sound.has_fallen(obs) if obs.shape[-1:] == self.sound.spaces[0].shape else super().has_fallen(obs)


def with_motor_fault(family: Family | str, gains: faults.Gains, start: int = 0) -> Family:
    """The family under `MotorFault`."""
    sound = _found(family)
    sent = faults.motor_map(gains, sound.spaces[1].shape[0]).T
    symmetries = [each for each in sound.symmetries() if np.allclose(each.action @ sent, sent @ each.action)]
    return FaultyFamily(sound, partial(faults.MotorFault, gains=gains, start=start), symmetries)


def with_delay(family: Family | str, steps: int) -> Family:
    """The family under `Delay`."""
    sound = _found(family)
    rest = faults.resting_command(sound.spaces[1])
    symmetries = [each for each in sound.symmetries() if np.allclose(each.action @ rest, rest)]
    faulty = FaultyFamily(sound, partial(faults.Delay, steps=steps), symmetries)
    faulty.spaces  # noqa: B018 - refuses a bad delay now
    faulty.memory = max(sound.memory, steps)
    return faulty


def with_hidden_columns(family: Family | str, columns: Iterable[int | str]) -> Family:
    """The family under `HiddenColumns`. A column is given by its number, or by its name in `obs_names`."""
    sound = _found(family)
    hidden = [_number(sound, column) for column in faults.listed(columns)]
    shown = faults.shown_columns(hidden, sound.spaces[0].shape[0])
    symmetries = [
        Symmetry(np.asarray(obs)[np.ix_(shown, shown)], action)
        for obs, action in sound.symmetries()
        if not np.asarray(obs)[np.ix_(shown, hidden)].any()
    ]
    faulty = FaultyFamily(sound, partial(faults.HiddenColumns, columns=hidden), symmetries)
    faulty.shown, faulty.released_columns = shown, Family.released_columns
    faulty.obs_names = tuple(name for column, name in enumerate(sound.obs_names) if column in shown)
    faulty.memory = max(sound.memory, 1)  # a speed shows in the last change
    rule = sound.alive_between
    if rule is None or rule.keys() & set(hidden):
        faulty.alive_between = None
    else:
        faulty.alive_between = {shown.index(column): interval for column, interval in rule.items()}
    return faulty


def with_sensor_noise(family: Family | str, std: ArrayLike) -> Family:
    """The family under `SensorNoise`."""
    sound = _found(family)
    levels = faults.noise_levels(std, sound.spaces[0].shape[0])
    noise = np.diag(levels**2)
    symmetries = [each for each in sound.symmetries() if np.allclose(each.obs @ noise, noise @ each.obs, atol=0)]
    faulty = FaultyFamily(sound, partial(faults.SensorNoise, std=levels), symmetries)
    if any(levels[column] for column in sound.alive_between or {}):
        faulty.alive_between = None
    return faulty


def _found(family: Family | str) -> Family:
    if not isinstance(family, Family | str):
        raise FamilyError(f"give a family's name or an instance of Family, not {family!r}")
    return find_family(family) if isinstance(family, str) else family


def _number(family: Family, column: int | str) -> int:
    if not isinstance(column, str):
        return column
    if column not in family.obs_names:
        raise FamilyError(f"there is no column {column!r}: the family names {', '.join(family.obs_names) or 'none'}")
    return family.obs_names.index(column)
