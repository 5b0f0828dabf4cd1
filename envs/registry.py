"""Find a family by name, and register the shipped ones with Gymnasium."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from .family import Family, FamilyError, Split
from .tasks import check_split, draw_tasks, named_task

FAMILIES = {
    "hopper_param": f"{__package__}.robots:HopperParam",
    "walker_param": f"{__package__}.robots:WalkerParam",
    "cheetah_dir": f"{__package__}.robots:CheetahDir",
    "cheetah_vel": f"{__package__}.robots:CheetahVel",
    "ant_dir": f"{__package__}.robots:AntDir",
    "pendulum": f"{__package__}.pendulum:Pendulum",
    "cheetah_mass": f"{__package__}.robots:CheetahMass",
    "cheetah_crippled": f"{__package__}.robots:CheetahCrippled",
    "reach": f"{__package__}.reach:Reach",
    "point_goal": f"{__package__}.point:PointGoal",
}
# Registering must not import MuJoCo, so it cannot ask the families.
EPISODE_STEPS = {"reach": 500, "point_goal": 25, "cheetah_mass": 1000, "cheetah_crippled": 1000}
GYM_PREFIX = "gym/"


def find_family(name: str, custom: Split | None = None) -> Family:
    """A shipped family, `module:Name` of a `Family` or its class, or `gym/ID` with the ranges in `custom`."""
    if name.startswith(GYM_PREFIX):
        from .gym_mujoco import GymMujoco

        return GymMujoco(name.removeprefix(GYM_PREFIX), custom or Split({}))
    module, _, attribute = FAMILIES.get(name, name).partition(":")
    if not (module and attribute) or module.startswith("."):
        raise FamilyError(f"unknown family {name!r}; choose from {', '.join(FAMILIES)}, module:Class or gym/ID")
    if module.endswith(".py") or "/" in module:
        raise FamilyError(f"name the module as `import` would, such as my_module:{attribute}, not the file {module}")
    try:
        family = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise FamilyError(f"cannot import {name}: {error}") from error
    if not issubclass(family if isinstance(family, type) else type(family), Family):
        raise FamilyError(f"{name} is not a subclass of metamodel.envs.Family, nor an instance of one")
    if missing := [needed for needed in ("parameters", "splits") if not getattr(family, needed, None)]:
        raise FamilyError(f"{name} must set {' and '.join(missing)}")
    found = family() if isinstance(family, type) else family
    for split in found.splits.values():
        check_split(found, split)
    return found


def named_modules(*names: str) -> list[str]:
    """The user's modules, from those of the names that are `module:Name` or `gym/module:ID`."""
    return [name.removeprefix(GYM_PREFIX).partition(":")[0] for name in names if ":" in name]


def find_split(family: Family, name: str, custom: Split | None = None) -> Split:
    """The named split, with the user's ranges laid over it. Custom OOD ranges replace the split's whole."""
    if name not in family.splits:
        raise FamilyError(f"unknown split {name!r}; choose from {', '.join(family.splits)}")
    split = family.splits[name]
    if custom:
        split = replace(
            split,
            train={**split.train, **custom.train},
            ood=custom.ood or split.ood,
            move_all=custom.move_all or split.move_all,
            tied=custom.tied or split.tied,
            further={**({} if custom.ood else split.further), **custom.further},
        )
    check_split(family, split)
    return split


def make_env(
    name: str,
    task: Mapping[str, ArrayLike] | ArrayLike | None = None,
    task_seed: int = 0,
    ood: bool | str = False,
    render_mode: str | None = None,
) -> gym.Env:
    """One task of a family: given by name or as a vector, or a seeded draw from the `ood` split's training range,
    its OOD range, or the further test range that `ood` names."""
    family = find_family(name)
    if render_mode not in (None, "rgb_array"):
        raise FamilyError(f"{name} renders only as rgb_array, not {render_mode}; gym.make can show that to a human")
    if task is None:
        split = find_split(family, "ood")
        within = "train" if not ood else f"ood_{ood}" if isinstance(ood, str) else "ood"
        if ood and within not in split.test_ranges:
            raise FamilyError(f"{name} has no OOD tasks" + (f" named {ood!r}" if isinstance(ood, str) else ""))
        rng = np.random.default_rng(task_seed)
        task = rng.choice(draw_tasks(family, split, 20, rng, within))
    elif isinstance(task, Mapping):
        task = named_task(family, family.splits["ood"], task)
    vector, size = np.asarray(task).ravel(), sum(parameter.size for parameter in family.parameters.values())
    if vector.dtype.kind not in "iuf" or len(vector) != size or not np.isfinite(vector).all():
        names = ", ".join(family.parameters)
        raise FamilyError(f"a task of {name} is a dict by name or {size} finite numbers, for {names}, not {task!r}")
    return (family.make_rendering if render_mode else family.make)(family.unpack(vector.astype(float)))


make_env.metadata = {"render_modes": ["rgb_array"]}  # type: ignore[attr-defined]  # for gym.make's own wrappers


def register_families() -> None:
    for name in FAMILIES:
        gym.register(
            f"metamodel/{name}-v0",
            entry_point=f"{__name__}:make_env",
            kwargs={"name": name},
            max_episode_steps=EPISODE_STEPS.get(name, Family.episode_steps),
        )
