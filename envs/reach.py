"""Meta-World's reach with the goal hidden."""

from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np

from .family import Family, FamilyError, Parameter, Split, Task

GOAL_BOX = {"goal_x": (-0.1, 0.1), "goal_y": (0.8, 0.9), "goal_z": (0.05, 0.3)}
# The same in every task, or its position would give the task away. Reset needs it 0.15 or more from the goal.
PUCK = (0.0, 0.6, 0.02)


class Reach(Family):
    summary = "A Sawyer arm reaches a hidden goal (Meta-World; needs the `reach` extra)"
    parameters = {name: Parameter(limits=limits) for name, limits in GOAL_BOX.items()}
    splits = {
        "ood": Split({name: [box] for name, box in GOAL_BOX.items()} | {"goal_x": [(-0.1, 0)]}, {"goal_x": [(0, 0.1)]}),
        "paper": Split({name: [box] for name, box in GOAL_BOX.items()}),
    }
    episode_steps = 500
    alive_between = {}

    def make(self, task: Task) -> gym.Env:
        return _sawyer(task)

    def make_rendering(self, task: Task) -> gym.Env:
        return _sawyer(task, render_mode="rgb_array", camera_name="behindGripper", width=320, height=240)


def _sawyer(task: Task, **rendering: Any) -> gym.Env:
    if find_spec("metaworld") is None:
        raise FamilyError(
            "reach needs Meta-World, which pins its own MuJoCo: in a fresh virtual environment, "
            "run `pip install '.[reach]'` in the metamodel checkout"
        )
    from .sawyer import SeededReach

    return SeededReach(np.concatenate([PUCK, *(task[name] for name in GOAL_BOX)]), **rendering)
