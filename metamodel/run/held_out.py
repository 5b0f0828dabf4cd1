"""What is kept from a model that learns from a user's logs, so that it can be judged."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..data.logs import Logs, Transitions
from ..seeds import torch_rng

HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 20  # tasks: each takes seconds to score


@dataclass(frozen=True)
class HeldOut:
    """Two episodes of each of some tasks: one as the context, one to predict."""

    contexts: list[Transitions]
    probes: list[Transitions]

    @staticmethod
    def of(tasks: Sequence[Transitions], pairs: int, generator: torch.Generator) -> "HeldOut":
        """`pairs` pairs, from the tasks in turn. A task with one episode has it cut in two."""
        drawn = []
        for index in range(pairs):
            rows = tasks[index % len(tasks)]
            ends = ((rows.terminated | rows.truncated).nonzero()[:, 0] + 1).tolist()
            edges = [0, *ends] if len(ends) > 1 else [0, rows.size // 2, rows.size]
            chosen = torch.randperm(len(edges) - 1, generator=generator)[:2].tolist()
            drawn.append([rows.rows(slice(edges[i], min(edges[i + 1], edges[i] + 1000))) for i in chosen])
        return HeldOut([pair[0] for pair in drawn], [pair[1] for pair in drawn])


def held_out_places(tasks: int, seed: int) -> list[int]:
    """With only two tasks, none can be spared."""
    count = min(max(1, int(HELD_OUT_SHARE * tasks)), MOST_HELD_OUT) if tasks > 2 else 0
    return sorted(torch.randperm(tasks, generator=torch_rng(seed, "held-out tasks"))[:count].tolist())


def hold_out_tasks(logs: Logs, seed: int) -> tuple[Logs, list[Transitions]]:
    """Training logs and held-out tasks.

    The training logs are moved up within `logs`, which is spoilt: a copy would double the memory needed.
    """
    held, tasks = set(held_out_places(logs.task_count, seed)), logs.tasks()
    spared, offsets = [Transitions.join([tasks[index]]) for index in sorted(held)], [0]
    for task in (task for index, task in enumerate(tasks) if index not in held):
        offsets.append(offsets[-1] + task.size)
        for whole, part in zip(logs.data, task, strict=True):
            whole.numpy()[offsets[-2] : offsets[-1]] = part.numpy()  # unlike torch, NumPy copies overlaps safely
    return Logs(logs.data.rows(slice(offsets[-1])), torch.tensor(offsets)), spared
