"""A system with dead time or hidden state is a Markov model of a longer state:

    [observation, exogenous inputs | the same and the action, 1 step ago | 2 steps ago | ...]

Only the observation is predicted. Exogenous inputs are given, and old entries shift. With neither, a state is an
observation.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import MetamodelError
from .logs import Logs, Transitions


class Layout(NamedTuple):
    observed: int
    action: int
    exogenous: int = 0
    history: int = 0
    """Past steps."""

    @staticmethod
    def of(logs: Logs) -> "Layout":
        size, action = logs.widths
        present = (size - action * logs.history) // (logs.history + 1)
        return Layout(present - logs.exogenous, action, logs.exogenous, logs.history)

    @property
    def present(self) -> int:
        """The width of one step's readings: the observation, then the exogenous inputs."""
        return self.observed + self.exogenous

    @property
    def frame(self) -> int:
        """The width of one past step."""
        return self.present + self.action

    @property
    def size(self) -> int:
        return self.present + self.history * self.frame

    @property
    def is_plain(self) -> bool:
        return not (self.exogenous or self.history)

    @property
    def least_known(self) -> int:
        """A state with fewer real past steps is not learned from. The older half says little, and may be assumed."""
        return (self.history + 1) // 2

    def shifted(self, state: Tensor, action: Tensor, readings: Tensor) -> Tensor:
        """The state that follows `action`, with the new `readings` [..., present]."""
        if not self.history:
            return readings
        old = state[..., : self.present], action, state[..., self.present : -self.frame]
        return torch.cat([readings, *(part.expand(*readings.shape[:-1], -1) for part in old)], dim=-1)

    def at_rest(self, readings: Tensor, action: Tensor) -> Tensor:
        """The state of a system that has long had these readings under this action."""
        return torch.cat([readings, *[readings, action.expand(*readings.shape[:-1], -1)] * self.history], dim=-1)

    def last_action(self, state: Tensor) -> Tensor:
        return state[..., 2 * self.present : self.present + self.frame]

    def differences(self) -> Tensor:
        """[size, size] the map that takes each past reading off the one after it. As they are, past readings are all
        but equal, and a network would be slow to find what little tells them apart."""
        matrix = torch.eye(self.size)
        for step in range(self.history):
            start = self.present + step * self.frame
            older, newer = torch.arange(self.present) + start, torch.arange(self.present) + max(0, start - self.frame)
            matrix[older, older], matrix[newer, older] = -1, 1
        return matrix

    def states(self, rows: Transitions) -> Transitions:
        """From readings in time order. Each episode loses its first `least_known` rows, but never its last."""
        return self._states(rows)[0] if self.history and rows.size else rows

    def logs(self, logs: Logs) -> Logs:
        """The same for whole logs."""
        if not self.history:
            return logs
        data, kept = self._states(logs.data)
        return replace(logs, data=data, offsets=torch.searchsorted(kept, logs.offsets), history=self.history)

    def check_long_enough(self, source: str, rows: Transitions, steps: int) -> None:
        if rows.size and (longest := int(_ages(rows).max()) + 1) <= steps:
            raise MetamodelError(
                f"the model's history of {self.history} steps needs episodes of over {steps} steps, in time order, "
                f"and the longest in {source} has {longest}"
            )

    def _states(self, rows: Transitions) -> tuple[Transitions, Tensor]:
        ages = _ages(rows)
        kept = ((ages >= self.least_known) | (ages.roll(-1) == 0)).nonzero()[:, 0]
        back = torch.arange(1, self.history + 1, device=kept.device).minimum(ages[kept, None])
        past = torch.cat([rows.obs, rows.action], dim=-1)[kept[:, None] - back].flatten(1)
        rows = rows.rows(kept)
        state = torch.cat([rows.obs, past], dim=-1)
        return rows._replace(obs=state, next_obs=self.shifted(state, rows.action, rows.next_obs)), kept


def _ages(rows: Transitions) -> Tensor:
    """[rows] how many steps of its episode came before each."""
    is_first = (rows.terminated | rows.truncated).roll(1)
    is_first[0] = True
    places = torch.arange(rows.size, device=is_first.device)
    return places - (places * is_first).cummax(0).values
