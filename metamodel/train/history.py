"""How many past steps a model needs: a small one is trained for each length, and predicts held-out stretches."""

from collections.abc import Callable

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

# Those that are tried, and what each is lengthened to: a new system's dead time may be longer than any in the logs.
LENGTHS = {0: 0, 1: 2, 2: 4, 4: 8, 8: 12, 16: 24, 32: 48}
WIDEST_STATE, MOST_NUMBERS = 400, 500_000_000  # of one state, and of all the logs' states
PROBED_ROWS, PROBED_TASKS, BATCH, WIDTH, Z_SIZE = 30_000, 16, 256, 48, 4
FEWEST_UPDATES = 300  # before a probe has learned its tasks' z, past steps would win just by giving the task away
AHEAD, STARTS = 12, 96  # steps that are predicted, from so many places in each task
# A longer history must cut the error by this share of its own, and of that of "nothing changes". Even where one step is
# the whole state, the last change is a hint that spares a small network some work.
CLEARLY_BETTER, WORTH_HAVING = 0.1, 0.03


def choose_history(run: Journal, logs: Logs) -> int:
    asked = run.config.model.history
    if asked != "auto":
        check_history(logs, asked)
        return asked
    lengths = [length for length in LENGTHS if _is_affordable(logs, LENGTHS[length])]
    if len(lengths) == 1:
        return 0
    if not (errors := run.restore("history")[1]):
        updates = max(FEWEST_UPDATES, run.config.model.probe_updates)
        with run.progress.stage("history", updates) as advance:
            errors = probe_errors(logs, lengths, updates, torch_rng(run.config.seed, "history"), advance)
        run.save("history", {}, errors)
    least = min(errors.values())
    needed = min(
        int(length) for length, error in errors.items() if error <= (1 + CLEARLY_BETTER) * least + WORTH_HAVING
    )
    history = LENGTHS[needed]
    run.set_metrics("history", [{"errors": errors, "chosen": history}])
    found = ", ".join(f"{errors[str(length)]:.2f} with {length}" for length in lengths)
    run.progress.say(f"history: {history} past steps (held-out error over that of no change: {found})")
    return history


def check_history(logs: Logs, history: int) -> None:
    layout = Layout.of(logs)._replace(history=history)
    layout.check_long_enough("the logs", logs.data, history)
    if history and 2 * layout.size * logs.data.size > MAX_NUMBERS:
        raise MetamodelError(
            f"with a history of {history} steps, these logs would pass the limit of {4 * MAX_NUMBERS / 1e9:g} GB"
        )


def probe_errors(
    logs: Logs, lengths: list[int], updates: int, generator: torch.Generator, advance: Callable[[int], None]
) -> dict[str, float]:
    """Each length's error over `AHEAD` steps, as a share of that of "nothing changes". Tasks get free vectors as z."""
    layout = Layout.of(logs)._replace(history=lengths[-1])
    tasks = torch.randperm(logs.task_count, generator=generator)[:PROBED_TASKS].tolist()
    logs = layout.logs(sample_episodes(logs.with_tasks([*map(logs.task, tasks)]), PROBED_ROWS, 1.0, generator))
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
        state, errors, changes = start.expand(len(sees), -1, -1, -1), torch.zeros(len(sees)), torch.zeros(())
        for _ in range(AHEAD):
            rows = logs.data.rows(index)
            action, exogenous = (
                rows.action.expand(len(sees), -1, -1, -1),
                rows.next_obs[..., layout.observed : layout.present],
            )
            state = domain.advance(state, action, change(state, action), exogenous)
            errors += (_distance(domain, state, rows.next_obs) * goes_on).sum((1, 2))
            changes += (_distance(domain, start, rows.next_obs) * goes_on).sum()
            goes_on = goes_on * ~(rows.terminated | rows.truncated)
            index = (index + 1).clamp(max=logs.data.size - 1)
    return dict(zip(map(str, lengths), (errors / (changes + 1e-12)).nan_to_num(1e6).tolist(), strict=True))


def _distance(domain: Domain, state: Tensor, true: Tensor) -> Tensor:
    return domain.observed((state - true).abs() / domain.obs.std).mean(-1)


def _is_affordable(logs: Logs, history: int) -> bool:
    """Episodes must be long beside it, and the states must fit in memory."""
    size, lengths = Layout.of(logs)._replace(history=history).size, logs.episodes[1]
    usual_length = lengths.repeat_interleave(lengths).median()
    return not history or bool(
        4 * history <= usual_length and size <= WIDEST_STATE and 2 * size * logs.data.size <= MOST_NUMBERS
    )
