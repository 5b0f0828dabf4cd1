"""A verdict on a user's logs needs some that the model has not seen: whole tasks, or stretches of time if there are
too few. It is given before the model goes on to learn from those too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..data.logs import Logs, Transitions
from ..seeds import torch_rng

HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 20  # tasks: each takes seconds to score
SHORTEST_STRETCH = 16  # rows


class Split(NamedTuple):
    logs: Logs
    """All of them."""
    kept: Logs
    spared: dict[str, Transitions]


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


def hold_out(logs: Logs, names: Sequence[str], seed: int) -> Split:
    """`logs` is spoilt: its held-out tasks are moved to its end, since a copy would double the memory needed."""
    held, tasks = held_out_places(logs.task_count, seed), logs.tasks()
    if not held:
        return _hold_out_stretches(logs, names)
    spared, offsets = {names[index]: Transitions.join([tasks[index]]) for index in held}, [0]
    for task in [*(task for index, task in enumerate(tasks) if index not in held), *spared.values()]:
        offsets.append(offsets[-1] + task.size)
        for whole, part in zip(logs.data, task, strict=True):
            whole.numpy()[offsets[-2] : offsets[-1]] = part.numpy()  # unlike torch, NumPy copies overlaps safely
    logs = replace(logs, offsets=torch.tensor(offsets))
    kept = replace(logs, data=logs.data.rows(slice(offsets[-1 - len(held)])), offsets=logs.offsets[: -len(held)])
    return Split(logs, kept, spared)


def _hold_out_stretches(logs: Logs, names: Sequence[str]) -> Split:
    kept, spared = [], {}
    for name, task in zip(names, logs.tasks(), strict=True):
        if (count := int(HELD_OUT_SHARE * task.size)) >= SHORTEST_STRETCH:
            spared[f"the last fifth of {name}"] = task.rows(slice(-count, None))
            task = task.rows(slice(-count))._replace(truncated=task.truncated[:-count].clone())
            task.truncated[-1] = ~task.terminated[-1]
        kept.append(task)
    return Split(logs, logs.with_tasks(kept), spared)
