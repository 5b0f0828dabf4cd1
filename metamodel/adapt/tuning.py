"""Fine-tune the ensemble on a task's own steps, rehearsing the logs so that it forgets no other gait."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..data.logs import Transitions, draw_rows
from ..model.dynamics import copied
from ..model.estimate import TaskEstimate
from ..model.losses import decoder_loss
from ..model.world import WorldModel
from ..planners.sac import lr_factor
from ..planners.soap import Soap
from .trained import TrainedModel

REHEARSED, OWN, ROWS = 11, 5, 16  # groups of each kind in a member's batch, and the rows of a group
UNKNOWN_WEIGHT = 0.01  # of a row outside the support, such as those after a fall
LEARNING_RATE, WARM_UP = 1.5e-3, 20


def fine_tuned(
    model: TrainedModel,
    estimate: TaskEstimate,
    rows: Transitions,
    known: Tensor,
    updates: int,
    generator: torch.Generator,
    advance: Callable[[], None],
) -> WorldModel:
    """A copy of the model's world. `known` [rows] is the support at each row. Rewards may be NaN."""
    world, memory, domain = copied(model.world), model.memory, model.world.domain
    learned_reward = model.dynamics([estimate]).rewards(rows)[0]
    rows = domain.reflect(
        rows._replace(reward=rows.reward.where(rows.reward.isfinite(), learned_reward)), estimate.symmetry
    )
    pool = Transitions.join([memory.data, rows._replace(action=rows.action @ estimate.motors)])
    z = model.space.z(torch.cat([model.space.anchors, estimate.task[None]]))

    ensemble, heads = world.dynamics.net, nn.ModuleList([world.dynamics, world.rewards]).requires_grad_()
    soap = Soap(ensemble, 0.0)
    adam = torch.optim.Adam([each for each in heads.parameters() if each is not ensemble.flat], fused=True)
    for step in range(updates):
        tasks = torch.randint(memory.task_count, (REHEARSED,), generator=generator, device=z.device)
        starts, lengths = (x[tasks].expand(world.members, -1) for x in (memory.offsets, memory.offsets.diff()))
        own = torch.multinomial(known + UNKNOWN_WEIGHT, world.members * OWN * ROWS, True, generator=generator)
        index = torch.cat(
            [draw_rows(starts, lengths, ROWS, generator), memory.data.size + own.view(-1, OWN, ROWS)], dim=1
        )
        heads.zero_grad()
        with torch.enable_grad():
            decoder_loss(world, pool.rows(index), torch.cat([z[tasks], z[-1:].expand(OWN, -1)]), generator).backward()
        nn.utils.clip_grad_norm_(heads.parameters(), 1.0, foreach=True)
        rate = LEARNING_RATE * min(1, (step + 1) / WARM_UP) * lr_factor(step, updates)
        adam.param_groups[0]["lr"] = rate / 2
        adam.step()
        soap.step(ensemble.flat, rate, step)
        advance()
    heads.requires_grad_(False).zero_grad()
    return world if all(each.isfinite().all() for each in heads.parameters()) else model.world
