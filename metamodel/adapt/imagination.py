"""A task's rollouts in the model: where they start, how far they are trusted, and what they promise."""

import torch
from torch import Tensor

from ..data.logs import Logs, Transitions
from ..model.dynamics import TaskDynamics
from ..planners.dynamics import sampled_path
from ..planners.policy import Policy
from ..planners.support import Ground, draw
from .estimator import support_of
from .work import CALL_ROWS, Work

LOGGED, OWN, FIRST = 3000, 4000, 3000  # starts: anywhere in the logs, in the task's own steps, and where episodes begin
USUAL = 0.9  # of real steps have no more than the usual uncertainty
NEGLIGIBLE = 0.03  # of a usual change: members that differ by less agree, however exact they are elsewhere
POOR = 0.01  # the share of real steps that earn less than a rollout does outside the support
TRIALS, PIECE, LONGEST = 16, 3, 240  # rollouts in each member; their steps in one piece of work, and in all


def ground_of(dynamics: TaskDynamics, memory: Logs, own: Transitions, generator: torch.Generator) -> Ground:
    """From the logs, as they look in a mirrored task, and from the task's `own` steps, of which there may be none."""
    domain, symmetry = dynamics.world.domain, dynamics.estimates[0].symmetry
    obs_map, action_map = (torch.linalg.inv(maps[symmetry]).T for maps in (domain.obs_maps, domain.action_maps))
    logged = memory.data.rows(draw(torch.arange(memory.data.size, device=obs_map.device), (LOGGED,), generator))
    obs, action, next_obs = logged.obs @ obs_map, logged.action @ action_map, logged.next_obs @ obs_map
    logged, own_firsts = logged._replace(obs=obs, action=action, next_obs=next_obs), first_states(own)
    support = support_of(domain, memory, obs_map).grown(own.obs, own_firsts)

    visited, starts = own.rows(support.known(own.obs) > 0.5), [obs[support.known(obs) > 0.5]]
    firsts = [x for x in (memory.data.obs[memory.episodes[0]] @ obs_map, own_firsts) if len(x)]
    starts += [draw(x, (FIRST // len(firsts),), generator) for x in firsts]
    if visited.size:  # a few rows should not be most of the starts
        starts.append(draw(visited.obs, (min(OWN, 20 * visited.size),), generator))

    some = logged.rows(slice(max(50, LOGGED // len(dynamics.z))))
    rewards = dynamics.rewards(some).flatten()
    plain = TaskDynamics(dynamics.world, dynamics.z)
    uncertainty = plain.step(some.obs.expand(len(dynamics.z), -1, -1), some.action).uncertainty.quantile(USUAL).item()
    if visited.size:  # where it has really been, there is data, however much the members disagree
        latest = visited.rows(slice(-LOGGED, None))
        uncertainty = max(
            uncertainty,
            dynamics.step(latest.obs.expand(len(dynamics.z), -1, -1), latest.action).uncertainty.quantile(USUAL).item(),
        )
    uncertainty = max(uncertainty, NEGLIGIBLE)
    worst = rewards.quantile(POOR).item()
    return Ground(torch.cat(starts), support, min(worst, 0) if domain.can_end else worst, rewards, uncertainty)


def first_states(rows: Transitions) -> Tensor:
    is_first = (rows.terminated | rows.truncated).roll(1)
    is_first[:1] = True
    return rows.obs[is_first]


def promise(
    policy: Policy, dynamics: TaskDynamics, ground: Ground, firsts: Tensor, steps: int, seed: int
) -> Work[Tensor]:
    """[trials] returns in the model over `steps` from some of `firsts`. With the same seed, trials are paired.

    Beyond `LONGEST` steps, a trial goes on earning as in its second half.
    """
    generator = torch.Generator(firsts.device).manual_seed(seed)
    obs, rewards = draw(firsts, (dynamics.members, 1, TRIALS), generator), []
    alive, trusted = torch.ones_like(obs[..., 0]), torch.ones_like(obs[..., 0])
    for _ in range(0, min(steps, LONGEST), PIECE):
        path = sampled_path(dynamics, obs, lambda _, obs: policy.action(obs), PIECE, generator)
        for known, reward, terminated in zip(ground.support.known(path.next_obs), *path[1:], strict=True):
            trusted = trusted * known if ground.is_wary else trusted
            rewards.append(alive * (trusted * (reward - ground.worst_reward) + ground.worst_reward))
            alive = alive * ~terminated
        obs = path.next_obs[-1]
        yield PIECE * (CALL_ROWS + TRIALS)
    earned = torch.stack(rewards)[:steps].flatten(1).nan_to_num(ground.worst_reward)
    return earned.sum(0) + (steps - len(earned)) * earned[len(earned) // 2 :].mean(0)


def is_clear(gains: Tensor) -> bool:
    """Whether the mean of paired gains lies two standard errors above 0."""
    return bool(gains.mean() > 2 * gains.std() / gains.numel() ** 0.5)
