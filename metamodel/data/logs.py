"""Logged transitions of several tasks, held as flat tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Transitions(NamedTuple):
    """Rows under any leading shape. Episodes lie back to back along the last leading axis."""

    obs: Tensor  # [..., obs]
    action: Tensor  # [..., action]
    reward: Tensor  # [...]
    next_obs: Tensor  # [..., obs]
    terminated: Tensor  # [...] the task ended the episode: nothing follows
    truncated: Tensor  # [...] the log stops here, at a time limit: the future still counts

    def rows(self, index: Tensor | slice | tuple | int | None) -> "Transitions":
        return Transitions(*(column[index] for column in self))

    def to(self, device: torch.device | str) -> "Transitions":
        return Transitions(*(column.to(device) for column in self))

    @property
    def size(self) -> int:
        return len(self.reward)

    @staticmethod
    def join(parts: "Sequence[Transitions]") -> "Transitions":
        return Transitions(*(torch.cat(columns) for columns in zip(*parts, strict=True)))

    @staticmethod
    def stack(steps: "Sequence[Transitions]") -> "Transitions":
        """[tasks, time] from steps of [tasks]."""
        return Transitions(*(torch.stack(columns, dim=1) for columns in zip(*steps, strict=True)))


@dataclass(frozen=True)
class Logs:
    """Task `i` owns rows `offsets[i]:offsets[i + 1]`, and its last row ends an episode."""

    data: Transitions
    offsets: Tensor  # [tasks + 1]
    exogenous: int = 0
    """So many columns of `obs` and `next_obs`, after the observation's, are exogenous inputs."""
    history: int = 0
    """So many past steps follow those: see `history.Layout`."""

    @staticmethod
    def of(tasks: Sequence[Transitions]) -> "Logs":
        return Logs(Transitions.join(tasks), torch.tensor([0, *(task.size for task in tasks)]).cumsum(0))

    def with_tasks(self, tasks: Sequence[Transitions]) -> "Logs":
        """Other tasks with the same columns."""
        return replace(Logs.of(tasks), exogenous=self.exogenous, history=self.history)

    @property
    def task_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def widths(self) -> tuple[int, int]:
        """Of an observation and of an action."""
        return self.data.obs.shape[1], self.data.action.shape[1]

    def task(self, index: int) -> Transitions:
        return self.data.rows(slice(int(self.offsets[index]), int(self.offsets[index + 1])))

    def tasks(self) -> list[Transitions]:
        return [self.task(index) for index in range(self.task_count)]

    def task_of(self, rows: Tensor) -> Tensor:
        return torch.bucketize(rows, self.offsets, right=True) - 1

    @cached_property
    def has_rewards(self) -> bool:
        """Logs without rewards hold zeros in their place."""
        return bool(self.data.reward.any())

    @cached_property
    def episodes(self) -> tuple[Tensor, Tensor]:
        """Each episode's first row and length."""
        ends = (self.data.terminated | self.data.truncated).nonzero()[:, 0] + 1
        starts = torch.cat([ends.new_zeros(1), ends[:-1]])
        return starts, ends - starts

    def to(self, device: torch.device | str) -> "Logs":
        return replace(self, data=self.data.to(device), offsets=self.offsets.to(device))

    def tensors(self) -> dict[str, Tensor]:
        return {**self.data._asdict(), "offsets": self.offsets}

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "Logs":
        return Logs(Transitions(*(tensors[name] for name in Transitions._fields)), tensors["offsets"])


def draw_rows(starts: Tensor, lengths: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """[..., count] rows drawn uniformly from each span."""
    draws = torch.randint(2**62, (*starts.shape, count), generator=generator, device=starts.device)
    return starts[..., None] + draws % lengths[..., None]
