"""Dyna (Sutton, 1991), as in MBPO (Janner et al., 2019): SAC on real rows, and on short rollouts in a model that
start from them. As in MOPO (Yu et al., 2020), a rollout earns r - penalty * uncertainty."""

import torch
from torch import Tensor

from .actor_critic import ActorCritic
from .dynamics import Dynamics
from .sac import SAC, Batch


@torch.no_grad()
def imagine(
    dynamics: Dynamics,
    net: ActorCritic,
    obs: Tensor,
    task: Tensor,
    horizon: int,
    penalty: float,
    generator: torch.Generator,
    bounds: tuple[Tensor, Tensor] | None = None,
) -> Batch:
    """Roll the policy out from obs [starts, obs] in tasks [starts, task].

    A rollout that terminates gives no further rows; one that reaches the horizon is bootstrapped.
    """
    steps, alive = [], [torch.ones(len(obs), dtype=torch.bool, device=obs.device)]
    for _ in range(horizon):
        noise = torch.randn(len(obs), len(net.action_scaler.mean), generator=generator, device=obs.device)
        action = net.act(obs, task, noise).clamp(*bounds) if bounds else net.act(obs, task, noise)
        next_obs, reward, terminated, uncertainty = (
            part[:, 0] for part in dynamics.step(obs[:, None], action[:, None])
        )
        reward = reward - penalty * uncertainty
        steps.append(Batch(obs, task, action, reward, next_obs, (~terminated).float(), torch.zeros_like(reward)))
        alive.append(alive[-1] & ~terminated)
        obs = next_obs
    return Batch.join(steps).rows(torch.cat(alive[:-1]))


def n_step_batch(steps: list[Batch], n: int, discount: float) -> Batch:
    """From the consecutive steps of some rollouts: rows that each span `n` of them, up to a termination."""
    path = Batch(*(torch.stack(column) for column in zip(*steps, strict=True)))
    count, going_on = len(steps) - n + 1, path.bootstrap.cumprod(0)
    reward, bootstrap = path.reward[:count], path.bootstrap[:count]
    for ahead in range(1, n):
        reward = reward + discount * bootstrap * path.reward[ahead : ahead + count]
        bootstrap = discount * bootstrap * path.bootstrap[ahead : ahead + count]
    rows = path.rows(slice(count))._replace(reward=reward, next_obs=path.next_obs[n - 1 :], bootstrap=bootstrap)
    return rows.rows(torch.cat([torch.ones_like(going_on[:1]), going_on])[:count] > 0)


def learn_from(
    learner: SAC, pool: Batch, steps: range, total: int, generator: torch.Generator, first: int = 0
) -> float:
    """Run `steps` of the updates from `first` to `total`, on rows drawn from `pool`. Returns the critics' mean loss."""
    size, device = learner.settings.batch, pool.obs.device
    order = torch.randperm(len(pool.obs), generator=generator, device=device)
    shuffled = pool.rows(order[torch.arange(len(steps) * size, device=device) % len(order)])
    batches = zip(*(column.split(size) for column in shuffled), strict=True)
    losses = [
        learner.update(Batch(*columns), step, generator, lr_factor(step - first, total - first))
        for step, columns in zip(steps, batches, strict=True)
    ]
    return torch.stack(losses).mean().item()


def lr_factor(step: int, total: int) -> float:
    """The factor on the learning rate, which falls through the second half."""
    return min(1, 0.05 + 2 * (1 - step / total))
