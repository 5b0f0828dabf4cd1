"""Train the Bayesian last layer's features through its own solve, as in ALPaCA (Harrison et al., 2018).

In each lesson the frozen ensemble is made wrong about a stretch of logs, by giving it another task's z or motors of
other gains. A ridge fitted to its errors on that stretch must predict those on other rows of the same task.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..data.logs import Logs, draw_rows
from ..model.correction import CorrectionPrior, features
from ..model.task_space import TaskSpace
from ..model.world import WorldModel

LESSONS, CONTEXT_ROWS, QUERY_ROWS = 6, (32, 64, 128), 64  # in each update
GAIN_SPREAD = 0.3
LEARNING_RATE = 3e-3


def learn_prior(
    world: WorldModel,
    space: TaskSpace,
    logs: Logs,
    updates: int,
    generator: torch.Generator,
    advance: Callable[[int], None],
) -> CorrectionPrior:
    prior = CorrectionPrior.untrained(world, logs.data)
    mixing = torch.eye(prior.root.shape[-1], device=generator.device).repeat(world.members, 1, 1).requires_grad_()
    log_ridge = prior.root.new_zeros(()).requires_grad_()
    optimiser = torch.optim.Adam([mixing])
    optimiser.add_param_group({"params": [log_ridge], "lr": 0.05})
    for step in range(updates):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - step / updates))
        phi, errors = _lessons(world, space, logs, CONTEXT_ROWS[step % len(CONTEXT_ROWS)], generator)
        with torch.enable_grad():
            loss = _query_loss((phi.flatten(1, 2) @ (prior.root @ mixing)).view_as(phi), errors, log_ridge.exp())
            optimiser.zero_grad()
            loss.backward()
        optimiser.step()
        advance(1)
    if mixing.isfinite().all():
        prior.root = prior.root @ mixing.detach()
    return prior


@torch.no_grad()
def _lessons(
    world: WorldModel, space: TaskSpace, logs: Logs, length: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Features and errors [members, lessons, rows, dim], the query's rows last."""
    domain, device = world.domain, generator.device
    tasks, others = torch.randint(logs.task_count, (2, LESSONS), generator=generator, device=device)
    starts, sizes = logs.offsets[tasks, None], logs.offsets.diff()[tasks, None]
    first = draw_rows(starts[:, 0], sizes[:, 0], 1, generator) - starts
    beyond = draw_rows(first[:, 0] + length, (sizes[:, 0] - length).clamp(min=1), QUERY_ROWS, generator)
    rows = logs.data.rows(starts + torch.cat([first + torch.arange(length, device=device), beyond], dim=1) % sizes)

    odd = torch.arange(LESSONS, device=device) % 2 > 0
    gains = torch.randn(LESSONS, 1, domain.action_size, generator=generator, device=device)
    x = domain.inputs(rows.obs, rows.action * (1 + GAIN_SPREAD * gains * odd[:, None, None]))[None]
    head = world.dynamics.at(space.z(space.anchors[tasks.where(odd, others)]))
    errors = domain.change.clipped(rows.next_obs - rows.obs) - head(x)[0].mean
    return features(head, x), errors * domain.moving


def _query_loss(phi: Tensor, errors: Tensor, ridge: Tensor) -> Tensor:
    """The log of the squared error that the ridge leaves, so that no lesson or column swamps the others."""
    seen, kernel = errors[..., :-QUERY_ROWS, :], phi @ phi[..., :-QUERY_ROWS, :].mT
    gram = kernel[..., :-QUERY_ROWS, :]
    gram = gram + (ridge + 1e-3) * gram.diagonal(dim1=-2, dim2=-1).mean() * torch.eye(gram.shape[-1]).to(gram)
    left = errors[..., -QUERY_ROWS:, :] - kernel[..., -QUERY_ROWS:, :] @ torch.linalg.solve_ex(gram, seen).result
    return (left.mean(0).square().mean(-2) + 1e-6).log().mean()
