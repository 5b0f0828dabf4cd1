"""Find how the task enters reward and dynamics, by training a small model of each form on the logs.

The most constrained form that predicts held-out rows about as well as the best one wins, because it is the
one that has a say about tasks beyond the training range.
"""

from collections.abc import Callable, Mapping
from math import inf
from typing import get_args

import torch
from torch import Tensor, nn

from ..data.logs import Transitions
from ..data.sampler import Sampler, poorest_rows
from ..model.domain import Domain
from ..model.losses import dynamics_loss, reward_loss
from ..model.world import DynamicsForm, DynamicsHead, RewardForm, RewardHead, Structure

PROBE_Z, PROBE_ROWS, PROBE_TASKS = 8, 384, 32
POOREST_SHARE = 0.02
REWARD_FORMS: tuple[RewardForm, ...] = get_args(RewardForm)
# `free` is not probed: `gain` already lets z reweight every feature of the last layer, and unlike `free` it goes on
# responding to z beyond the training tasks. `model.structure = "concatenated"` selects it.
DYNAMICS_FORMS: tuple[DynamicsForm, ...] = ("shared", "motors", "gain")


def probe_errors(
    domain: Domain, sampler: Sampler, updates: int, generator: torch.Generator, advance: Callable[[int], None]
) -> dict[str, dict[str, float]]:
    """Each form's mean absolute error on held-out rows, in standard deviations. Tasks get free vectors as z."""
    tasks = sampler.tasks(PROBE_TASKS, generator)
    inputs, outputs = domain.obs_size + domain.action_size, domain.layout.observed
    rewards = {form: RewardHead(form, 1, inputs + outputs, PROBE_Z, generator) for form in REWARD_FORMS}
    forms = [form for form in DYNAMICS_FORMS if form != "motors" or domain.layout.is_plain]
    dynamics = {form: DynamicsHead(form, 1, [inputs, 64, 64, outputs], PROBE_Z, generator) for form in forms}
    probes: list[tuple[DynamicsHead | RewardHead, Callable]] = [(head, reward_loss) for head in rewards.values()]
    probes += [(head, dynamics_loss) for head in dynamics.values()]
    heads = nn.ModuleList(head for head, _ in probes)
    z = nn.Parameter(0.01 * torch.randn(len(probes), len(tasks), PROBE_Z, generator=generator))

    optimiser = torch.optim.Adam([z, *heads.parameters()], fused=True)
    for step in range(updates):
        optimiser.param_groups[0]["lr"] = 8e-3 * min(1, 2 * (1 - step / updates))
        rows = sampler.rows(tasks[None], PROBE_ROWS // len(tasks), generator)
        optimiser.zero_grad()
        torch.stack(
            [loss(head, domain, rows, own) for (head, loss), own in zip(probes, z, strict=True)]
        ).sum().backward()
        optimiser.step()
        advance(1)

    def errors(rows: Transitions) -> list[float]:
        with torch.no_grad():
            return [_error(head, domain, rows, own) for (head, _), own in zip(probes, z, strict=True)]

    held_out = errors(sampler.held_out_rows(tasks[None], 512, generator))
    poorest = errors(poorest_rows(sampler.logs, POOREST_SHARE, tasks[None], 512, generator))
    return {
        "reward": dict(zip(rewards, held_out, strict=False)),
        "poorest_reward": dict(zip(rewards, poorest, strict=False)),
        "dynamics": dict(zip(dynamics, held_out[len(rewards) :], strict=True)),
    }


def _error(head: DynamicsHead | RewardHead, domain: Domain, rows: Transitions, z: Tensor) -> float:
    x, change = domain.inputs(rows.obs, rows.action), rows.next_obs - rows.obs
    if isinstance(head, RewardHead):
        errors = head.at(z)(domain.with_change(x, change))[0].mean - domain.reward(rows.reward[..., None])
    else:
        errors = head.at(z)(x)[0].mean - domain.target(change)
    return errors.abs().mean().item()


def choose_structure(errors: Mapping[str, Mapping[str, float]]) -> Structure:
    reward, poorest, dynamics = errors["reward"], errors["poorest_reward"], errors["dynamics"]
    best = min(reward.values())
    good = [form for form in REWARD_FORMS if reward[form] <= 1.2 * best + 0.002]
    # Good behaviour gives its task away, so a shared reward can pass for right. The poorest episodes expose it.
    if poorest["shared"] > 2 * min(poorest.values()) + 0.005:
        good = [form for form in good if form != "shared"]
    form = (good or ["free"])[0]
    # Tasks differ somewhere. A probe sees little of it in dynamics, where a task's own behaviour gives it away.
    varying: DynamicsForm = "motors" if dynamics.get("motors", inf) < 0.97 * dynamics["gain"] else "gain"
    varies = form == "shared" or dynamics[varying] < 0.93 * dynamics["shared"]
    return Structure(varying if varies else "shared", form)
