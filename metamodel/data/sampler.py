"""Draw training rows from logs, with a part of each task held out."""

from typing import NamedTuple

import torch
from torch import Tensor

from .logs import Logs, Transitions, draw_rows

BLOCK = 200  # long episodes are cut into blocks, so that a log of one episode can still be split


class Spans(NamedTuple):
    """Stretches of consecutive rows, ordered by task."""

    starts: Tensor  # [spans]
    lengths: Tensor  # [spans]
    first: Tensor  # [tasks] each task's first span
    counts: Tensor  # [tasks]

    @staticmethod
    def of(logs: Logs, starts: Tensor, lengths: Tensor) -> "Spans":
        counts = logs.task_of(starts).bincount(minlength=logs.task_count)
        return Spans(starts, lengths, counts.cumsum(0) - counts, counts)

    def draw(self, tasks: Tensor, spans: int, rows: int, generator: torch.Generator) -> Tensor:
        """[..., spans * rows] row numbers: `rows` from each of `spans` random spans of each task."""
        chosen = draw_rows(self.first[tasks], self.counts[tasks], spans, generator)
        return draw_rows(self.starts[chosen], self.lengths[chosen], rows, generator).flatten(-2)

    def runs(self, tasks: Tensor, most: int) -> Tensor:
        """[tasks, 1, steps] row numbers through each task's longest span. A shorter one begins again."""
        longest = torch.stack(
            [self.first[task] + each.argmax() for task, each in enumerate(self.lengths.split(self.counts.tolist()))]
        )[tasks]
        steps = torch.arange(min(most, int(self.lengths[longest].max())), device=tasks.device)
        return self.starts[longest, None, None] + steps % self.lengths[longest, None, None]

    def whole(self, tasks: Tensor, generator: torch.Generator) -> list[slice]:
        """A random span of each task."""
        chosen = draw_rows(self.first[tasks], self.counts[tasks], 1, generator)[:, 0]
        return [slice(int(self.starts[span]), int(self.starts[span] + self.lengths[span])) for span in chosen]


def episode_returns(logs: Logs) -> Tensor:
    return torch.segment_reduce(logs.data.reward, "sum", lengths=logs.episodes[1])


def best_episodes(logs: Logs, share: float) -> Tensor:
    """[episodes] whether each is in the top `share` of its task by return. Every task has at least one.

    Without rewards no episode is better than another, so all are.
    """
    spans = Spans.of(logs, *logs.episodes)
    if not logs.has_rewards:
        return torch.ones_like(spans.starts, dtype=torch.bool)
    task = logs.task_of(spans.starts)
    by_return = episode_returns(logs).argsort(descending=True, stable=True)
    place = by_return[task[by_return].argsort(stable=True)].argsort() - spans.first[task]
    return place < (share * spans.counts[task]).clamp(min=1)


def poorest_rows(logs: Logs, share: float, tasks: Tensor, count: int, generator: torch.Generator) -> Transitions:
    """[..., count] from the bottom `share` of each task's episodes by return."""
    poorest = best_episodes(Logs(logs.data._replace(reward=-logs.data.reward), logs.offsets), share)
    spans = Spans.of(logs, *(column[poorest] for column in logs.episodes))
    return logs.data.rows(spans.draw(tasks, count, 1, generator))


def sums_to_go(values: Tensor, lengths: Tensor, discount: float) -> Tensor:
    """[rows] the discounted sum from each row to the end of its episode, for episodes of `lengths` back to back."""
    rows = torch.arange(len(values), device=values.device)
    left, total, reach = lengths.cumsum(0).repeat_interleave(lengths) - rows, values, 1
    while reach < int(lengths.max()):  # each pass doubles the steps that are summed
        total, reach = total + discount**reach * total.roll(-reach) * (left > reach), 2 * reach
    return total


class PolicySampler:
    """Half of what it draws is good behaviour to imitate, and half shows the critics the rest."""

    def __init__(self, logs: Logs, best_share: float) -> None:
        (starts, lengths), best = logs.episodes, best_episodes(logs, best_share)
        self.best, self.anywhere = Spans.of(logs, starts[best], lengths[best]), Spans.of(logs, starts, lengths)

    def draw(self, tasks: Tensor, each: int, generator: torch.Generator) -> Tensor:
        """[tasks, 2 * each] row numbers, the best episodes' first."""
        return torch.cat([spans.draw(tasks, each, 1, generator) for spans in (self.best, self.anywhere)], dim=-1)


class Sampler:
    def __init__(self, logs: Logs, held_out: float, best_share: float = 0.25) -> None:
        self.logs, self.device = logs, logs.offsets.device
        starts, lengths = logs.episodes
        block = min(BLOCK, max(1, int(logs.offsets.diff().min()) // 10))
        pieces = (lengths + block - 1) // block
        episode = torch.repeat_interleave(pieces)
        offset = (torch.arange(len(episode), device=self.device) - (pieces.cumsum(0) - pieces)[episode]) * block
        blocks = Spans.of(logs, starts[episode] + offset, (lengths[episode] - offset).clamp(max=block))

        # Evenly spaced through each task's log, so that they cover every stage of its behaviour policy.
        task = logs.task_of(blocks.starts)
        place = torch.arange(len(task), device=self.device) - blocks.first[task]
        period = blocks.counts[task].clamp(max=round(1 / held_out))
        held = place % period == period - 1
        best = best_episodes(logs, best_share)[episode] & ~held
        best |= ~held & (task[best].bincount(minlength=logs.task_count) == 0)[task]
        self.train, self.best, self.held_out = (
            Spans.of(logs, blocks.starts[keep], blocks.lengths[keep]) for keep in (~held, best, held)
        )
        self._ends = torch.cat([starts + lengths, self.held_out.starts]).sort().values - 1

    def tasks(self, count: int, generator: torch.Generator) -> Tensor:
        """Distinct tasks, as many as there are up to `count`."""
        return torch.randperm(self.logs.task_count, generator=generator, device=self.device)[:count]

    def rows(self, tasks: Tensor, count: int, generator: torch.Generator) -> Transitions:
        """[..., count]: half from anywhere in each task's log, half from its best episodes, where a planner goes."""
        anywhere = self.train.draw(tasks, count - count // 2, 1, generator)
        return self.logs.data.rows(torch.cat([anywhere, self.best.draw(tasks, count // 2, 1, generator)], dim=-1))

    def stretches(
        self, tasks: Tensor, count: int, steps: int, generator: torch.Generator
    ) -> tuple[Transitions, Tensor]:
        """[steps, ..., count] rows in time order; and whether each is still in its episode, and not held out."""
        starts = self.train.draw(tasks, count, 1, generator)
        last = self._ends[torch.bucketize(starts, self._ends)]
        numbers = starts + torch.arange(steps, device=self.device).view(-1, *[1] * starts.ndim)
        return self.logs.data.rows(numbers.minimum(last)), numbers <= last

    def episode_rows(self, tasks: Tensor, count: int, generator: torch.Generator) -> Transitions:
        """[..., count] from one episode of each task, like the context at test time."""
        return self.logs.data.rows(self.train.draw(tasks, 1, count, generator))

    def held_out_rows(self, tasks: Tensor, count: int, generator: torch.Generator) -> Transitions:
        return self.logs.data.rows(self.held_out.draw(tasks, count, 1, generator))

    def held_out_pairs(
        self, count: int, among: int, generator: torch.Generator
    ) -> list[tuple[Transitions, Transitions]]:
        """From the first `among` tasks in turn: a whole block of the training rows, and one of the held-out rows."""
        tasks = torch.randperm(among, generator=generator, device=self.device)[:count].repeat(count)[:count]
        blocks = [spans.whole(tasks, generator) for spans in (self.train, self.held_out)]
        return [(self.logs.data.rows(one), self.logs.data.rows(other)) for one, other in zip(*blocks, strict=True)]


def sample_episodes(logs: Logs, rows: int, best_share: float, generator: torch.Generator) -> Logs:
    """About `rows` rows in whole episodes, shared evenly among the tasks: two thirds from each task's best."""
    starts, lengths = logs.episodes
    spans, best = Spans.of(logs, starts, lengths), best_episodes(logs, best_share)
    budget, tasks = max(2, rows // logs.task_count), []
    rest = budget // 3 if logs.has_rewards else 0
    for first, count in zip(spans.first.tolist(), spans.counts.tolist(), strict=True):
        shuffled, pieces = first + torch.randperm(count, generator=generator), []
        for episodes, room in ((shuffled[best[shuffled]], budget - rest), (shuffled[~best[shuffled]], rest)):
            for episode in episodes[(lengths[episodes].cumsum(0) - lengths[episodes]) < room].tolist():
                piece = logs.data.rows(starts[episode] + torch.arange(min(int(lengths[episode]), budget)))
                piece.truncated[-1] = ~piece.terminated[-1]
                pieces.append(piece)
        tasks.append(Transitions.join(pieces))
    return logs.with_tasks(tasks)
