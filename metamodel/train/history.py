"""How many past steps a model needs. A regression finds the dead time; small networks say whether the past helps."""

import warnings
from collections.abc import Callable
from math import log
from typing import Any

import torch
from torch import Tensor, nn

from ..data.arrays import MAX_NUMBERS
from ..data.history import Layout
from ..data.logs import Logs
from ..data.sampler import Sampler, sample_episodes
from ..errors import MetamodelError
from ..model.domain import Domain
from ..model.world import DynamicsHead
from ..seeds import torch_rng
from .rounds import Journal

LEAST, GENEROSITY = 12, 1.5  # steps; and a factor on the dead time, since a new system's may be longer than the logs'
SHORT, FEW_ROWS, OVERFITTING = 4, 2000, 2.0  # the history on so few rows, if a generous one errs so many times as much
LONGEST_LAG = 256
MOST, EXACT = 0.8, 0.01  # shares: of the gain that old commands bring, and of the variance that is of no concern
WIDEST_STATE, MOST_NUMBERS = 2048, 500_000_000  # of one state, and of all the logs' states
PROBED_ROWS, PROBED_TASKS, BATCH, WIDTH, Z_SIZE = 30_000, 16, 256, 48, 4
FEWEST_UPDATES = 300  # before a probe has learned its tasks' z, past steps would win just by giving the task away
AHEAD, STARTS = 12, 96  # steps that are predicted, from so many places in each task
# The past must cut the error by this share of its own, and of that of "nothing changes". Even where one step is
# the whole state, the last change is a hint that spares a small network some work.
CLEARLY_BETTER, WORTH_HAVING = 0.1, 0.03
MUCH = 0.15  # the same second share for a single column, whose error must also be halved


def choose_history(run: Journal, logs: Logs) -> int:
    if run.config.model.history != "auto":
        check_history(logs, run.config.model.history)
        return run.config.model.history
    if not (found := run.restore("history")[1]):
        run.save("history", {}, found := _found(run, logs))
    run.set_metrics("history", [found])
    errors = ", ".join(f"{error:.2f} with {length}" for length, error in found["errors"].items())
    run.progress.say(f"history: {found['chosen']} past steps" + bool(errors) * f" (held-out error: {errors})")
    return found["chosen"]


def check_history(logs: Logs, history: int) -> None:
    layout = Layout.of(logs)._replace(history=history)
    layout.check_long_enough("the logs", logs.data, history)
    if history > (most := _room(logs, MAX_NUMBERS)):
        raise MetamodelError(
            f"model.history can be at most {most} for these logs, not {history}: a state holds at most "
            f"{WIDEST_STATE:,} numbers, and all states {4 * MAX_NUMBERS / 1e9:g} GB. Use fewer columns, or longer steps"
        )


def _found(run: Journal, logs: Logs) -> dict[str, Any]:
    generator, updates = torch_rng(run.config.seed, "history"), max(FEWEST_UPDATES, run.config.model.probe_updates)
    room, lengths = _room(logs, MOST_NUMBERS), logs.episodes[1]
    longest = min(LONGEST_LAG, int(lengths.repeat_interleave(lengths).median()) // 4)
    if min(room, longest) < 2:
        return {"errors": {}, "chosen": 0}
    tasks = torch.randperm(logs.task_count, generator=generator)[:PROBED_TASKS].tolist()
    logs = sample_episodes(logs.with_tasks([*map(logs.task, tasks)]), PROBED_ROWS, 1.0, generator)
    lag = dead_time(logs, min(longest, int(logs.episodes[1].max()) // 4))
    generous = min(max(LEAST, round(GENEROSITY * lag)), room, longest)
    tried = sorted({0, short := min(SHORT, generous), generous})
    with run.progress.stage("history", updates) as advance:
        by_column, changes = probe_errors(logs, tried, updates, generator, advance)
    errors = dict(zip(map(str, tried), (by_column.sum(1) / changes.sum()).tolist(), strict=True))
    is_needed = errors["0"] > (1 + CLEARLY_BETTER) * min(errors.values()) + WORTH_HAVING
    is_needed |= bool((by_column[0] > 2 * by_column.amin(0) + MUCH * changes).any())  # one column among many
    if lag > generous:
        warnings.warn(
            f"commands still matter after {lag} steps, and there is room for a history of {room}", stacklevel=1
        )
    is_scant = logs.data.size < FEW_ROWS and GENEROSITY * lag <= short
    overfits = is_scant and errors[str(generous)] > OVERFITTING * errors[str(short)]
    return {"errors": errors, "chosen": is_needed * (short if overfits else generous)}


def _room(logs: Logs, numbers: int) -> int:
    """The longest history whose states are within the limits."""
    layout = Layout.of(logs)
    return max(0, (min(WIDEST_STATE, numbers // (2 * logs.data.size)) - layout.present) // layout.frame)


def dead_time(logs: Logs, longest: int) -> int:
    """How old the commands and exogenous inputs must be to give a linear model of any one column most of what they can
    give it. The Bayesian information criterion says what that is."""
    rows, observed, (starts, lengths) = logs.data, Layout.of(logs).observed, logs.episodes
    readings, given = rows.obs[:, :observed], torch.cat([rows.action, rows.obs[:, observed:]], dim=1)
    longest = min(longest, WIDEST_STATE // given.shape[1])
    now = (torch.arange(rows.size) - starts.repeat_interleave(lengths) >= longest).nonzero()
    recent = readings[now - torch.arange(min(longest, 1 + -(-LEAST // observed)))]
    x = torch.cat([recent.flatten(1), given[now - torch.arange(longest + 1)].flatten(1)], dim=1)
    y = (rows.next_obs[:, :observed] - readings)[now[:, 0]]
    x, y = ((each - each.mean(0)).double() / (each.std(0, correction=0) + 1e-30) for each in (x, y))

    # The inputs come newest first, so one Cholesky factor serves every length.
    root = torch.linalg.cholesky(x.T @ x + 1e-6 * torch.eye(x.shape[1]).to(x))
    explained = torch.linalg.solve_triangular(root, x.T @ y, upper=False).square().cumsum(0) / len(x)
    counts = x.shape[1] - given.shape[1] * torch.arange(longest, -1, -1)
    errors = (1 + EXACT - explained[counts - 1]).log()
    best = (errors + counts[:, None] * log(len(x)) / len(x)).argmin(0, keepdim=True)
    return int((errors <= errors[0].lerp(errors.gather(0, best), MOST)).int().argmax(0).max())


def probe_errors(
    logs: Logs, lengths: list[int], updates: int, generator: torch.Generator, advance: Callable[[int], None]
) -> tuple[Tensor, Tensor]:
    """Errors [lengths, obs] over `AHEAD` steps, and those [obs] of "nothing changes". Tasks get free vectors as z."""
    layout = Layout.of(logs)._replace(history=lengths[-1])
    logs = layout.logs(logs)
    domain, sampler = Domain.of(logs.data, generator, layout=layout), Sampler(logs, 0.2, best_share=1.0)

    # The probes are the members of one network, each blind to what lies beyond its length.
    places = torch.arange(layout.size + layout.action)
    sees = torch.stack([(places < layout._replace(history=n).size) | (places >= layout.size) for n in lengths])
    head = DynamicsHead("free", len(lengths), [len(places), WIDTH, WIDTH, layout.observed], Z_SIZE, generator)
    z, every = nn.Parameter(torch.zeros(logs.task_count, Z_SIZE)), torch.arange(logs.task_count)

    def change(state: Tensor, action: Tensor) -> Tensor:
        return head.at(z)(domain.inputs(state, action) * sees[:, None, None])[0].mean

    optimiser = torch.optim.AdamW([z, *head.parameters()], weight_decay=0.1, fused=True)
    for step in range(updates):
        optimiser.param_groups[0]["lr"] = 8e-3 * min(1, 2 * (1 - step / updates))
        rows = sampler.rows(every[None], BATCH // len(every), generator)
        optimiser.zero_grad()
        nn.functional.huber_loss(
            change(rows.obs, rows.action), domain.target(rows.next_obs - rows.obs).expand(len(sees), -1, -1, -1)
        ).backward()
        optimiser.step()
        advance(1)

    with torch.no_grad():
        index, goes_on = sampler.held_out.draw(every, STARTS, 1, generator), torch.ones(len(every), STARTS)
        start = logs.data.obs[index]
        state, errors, changes = start.expand(len(sees), -1, -1, -1), torch.zeros(()), torch.tensor(1e-12)
        for _ in range(AHEAD):
            rows = logs.data.rows(index)
            action, exogenous = (
                rows.action.expand(len(sees), -1, -1, -1),
                rows.next_obs[..., layout.observed : layout.present],
            )
            state = domain.advance(state, action, change(state, action), exogenous)
            errors = errors + (_distance(domain, state, rows.next_obs) * goes_on[..., None]).sum((1, 2))
            changes = changes + (_distance(domain, start, rows.next_obs) * goes_on[..., None]).sum((0, 1))
            goes_on = goes_on * ~(rows.terminated | rows.truncated)
            index = (index + 1).clamp(max=logs.data.size - 1)
    return errors.nan_to_num(1e12), changes


def _distance(domain: Domain, state: Tensor, true: Tensor) -> Tensor:
    return domain.observed((state - true).abs() / domain.obs.std)
