"""When its numbers blow up, MuJoCo puts the system back at rest and carries on. That must not pass for a step."""

import sys
from typing import Any

import gymnasium as gym

from .family import FamilyError


class StabilityCheck:
    """Call it after each step of an environment. It does nothing unless that holds an `MjData`."""

    def __init__(self, env: gym.Env) -> None:
        # Found by name, so that other families need not import MuJoCo.
        self.counts = [_blow_ups(held) for held in vars(env.unwrapped).values() if type(held).__name__ == "MjData"]

    def __call__(self) -> None:
        if any(any(counts.tolist()) for counts in self.counts):
            raise FamilyError(
                "MuJoCo found the simulation unstable and reset it; narrow the tasks' ranges, or shorten its time step"
            )


def _blow_ups(data: Any) -> Any:
    """A view of how often positions, velocities and accelerations were NaN or huge since the last reset."""
    kinds = sys.modules["mujoco"].mjtWarning
    return data.warning.number[int(kinds.mjWARN_BADQPOS) : int(kinds.mjWARN_BADQACC) + 1]
