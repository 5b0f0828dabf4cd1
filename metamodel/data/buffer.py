"""An agent's own steps."""

import torch
from torch import Tensor

from .logs import Transitions

KEPT_ROWS = 20_000


class EpisodeBuffer:
    """The latest `KEPT_ROWS` steps. Its memory is taken once, so that no step waits for more."""

    def __init__(self, first: Transitions, dropped: int = 0) -> None:
        """Steps are numbered from 0, and so many have been `dropped` before the `first`."""
        self._store = Transitions(*(column.new_empty(KEPT_ROWS, *column.shape[1:]) for column in first))
        self.end = dropped
        self.append(first)

    @property
    def size(self) -> int:
        return min(self.end, self._store.size)

    @property
    def start(self) -> int:
        return self.end - self.size

    def rows(self, numbers: Tensor) -> Transitions:
        """A copy."""
        return self._store.rows(numbers % self._store.size)

    def latest(self, count: int = KEPT_ROWS) -> Transitions:
        return self.rows(torch.arange(max(self.start, self.end - count), self.end))

    def append(self, rows: Transitions) -> None:
        places = torch.arange(self.end, self.end + rows.size)[-self._store.size :] % self._store.size
        for column, new in zip(self._store, rows, strict=True):
            column[places] = new[-self._store.size :]
        self.end += rows.size

    def end_episode(self) -> None:
        last = (self.end - 1) % self._store.size
        self._store.truncated[last] = ~self._store.terminated[last]
