"""What the policy learns from offline: logged rows, those rows relabelled for imagined tasks, and rollouts."""

from math import ceil

import torch
from torch import Tensor

from ..adapt.dynamics import TaskDynamics
from ..data.logs import Logs, Transitions, draw_rows
from ..data.sampler import PolicySampler
from ..model.task_space import TaskSpace
from ..model.world import WorldModel
from ..planners.actor_critic import ActorCritic
from ..planners.dyna import imagine
from ..planners.sac import Batch

CANDIDATES, SCORED_ROWS = 160, 24  # episodes, and rows of each, searched for behaviour that suits a task
MATCHED_SHARE = 0.03


class Experience:
    def __init__(self, world: WorldModel, space: TaskSpace, logs: Logs, best_share: float) -> None:
        self.world, self.space, self.logs, self.sampler = world, space, logs, PolicySampler(logs, best_share)

    def logged(self, count: int, generator: torch.Generator) -> Batch:
        tasks = _draw(self.logs.task_count, count // 2, generator)
        return halves_batch(self._own_rows(tasks, 1, generator), self.space.anchors[tasks])

    def relabelled(self, tasks: Tensor, count: int, generator: torch.Generator) -> Batch:
        """About `count` logged rows, as they would have turned out in tasks [tasks, size]."""
        each, z = max(1, count // (2 * len(tasks))), self.space.z(tasks)
        nearest = torch.cdist(tasks, self.space.anchors).argmin(1)
        if self.world.structure.dynamics == "shared":
            rows = self._matching_rows(z, each, generator)
        else:
            rows = self._own_rows(nearest, each, generator)
        return halves_batch(self._relabel(rows, self.space.z(self.space.anchors[nearest]), z), tasks)

    def rollouts(
        self, net: ActorCritic, starts: Batch, count: int, horizon: int, penalty: float, generator: torch.Generator
    ) -> Batch:
        """About `count` rows of the policy's own steps in the model, from random rows of `starts`."""
        drawn = _draw(len(starts.obs), ceil(count / horizon), generator)
        obs, task = starts.obs[drawn], starts.task[drawn]
        dynamics = TaskDynamics(self.world, self.space.z(task))
        bounds = dynamics.action_low, dynamics.action_high
        return imagine(dynamics, net, obs, task, horizon, penalty * net.reward_scale.item(), generator, bounds)

    def _relabel(self, rows: Transitions, origin: Tensor, z: Tensor) -> Transitions:
        """Logged rows [tasks, rows] of the tasks `origin`, as they would have turned out in the tasks `z`.

        Only the difference between the two predictions is added to the next state, so most model error cancels.
        """
        if self.world.structure.dynamics != "shared":
            domain = self.world.domain
            there, here = (self.world.at(x).change(rows.obs[None], rows.action[None]).mean.mean(0) for x in (z, origin))
            next_obs = rows.next_obs + (there - here) * domain.change.std * domain.moving
            logged = torch.where(rows.terminated, 1.0, -1.0)
            rows = rows._replace(next_obs=next_obs, terminated=domain.terminated(next_obs, logged))
        return rows._replace(reward=self._rewards(rows, z))

    def _rewards(self, rows: Transitions, z: Tensor) -> Tensor:
        """[tasks, rows]: what rows [tasks or 1, rows] would have earned in the tasks `z`."""
        reward = self.world.at(z).reward(rows.obs[None], rows.action[None], rows.next_obs[None]).mean.mean(0)
        return self.world.domain.reward.restore(reward[..., 0]).expand(len(z), -1)

    def _own_rows(self, tasks: Tensor, each: int, generator: torch.Generator) -> Transitions:
        return self.logs.data.rows(self.sampler.draw(tasks, each, generator))

    def _matching_rows(self, z: Tensor, each: int, generator: torch.Generator) -> Transitions:
        """Where dynamics are shared, any episode could happen in any task: take the best paid."""
        data, best, device = self.logs.data, self.sampler.best, generator.device
        episodes = torch.randperm(len(best.starts), generator=generator, device=device)[:CANDIDATES]
        starts, lengths = best.starts[episodes], best.lengths[episodes]
        places = (torch.arange(SCORED_ROWS, device=device) + 0.5) / SCORED_ROWS
        scored = starts[:, None] + (lengths[:, None] * places).long()
        rewards = self._rewards(data.rows(scored.view(1, -1)), z)
        returns = rewards.reshape(len(z), -1, SCORED_ROWS).mean(-1) * lengths
        matched = returns.topk(ceil(MATCHED_SHARE * len(episodes))).indices

        chosen = matched.gather(1, torch.randint(matched.shape[1], (len(z), each), generator=generator, device=device))
        others = torch.randint(data.size, chosen.shape, generator=generator, device=device)
        return data.rows(torch.cat([draw_rows(starts[chosen], lengths[chosen], 1, generator)[..., 0], others], dim=1))


def halves_batch(rows: Transitions, tasks: Tensor) -> Batch:
    """From [tasks, rows], where the first half of each task's rows are to be imitated."""
    count = rows.reward.shape[1]
    imitate = (torch.arange(count, device=tasks.device) < count // 2).float().repeat(len(tasks))
    flat = Transitions(*(column.flatten(0, 1) for column in rows))
    return as_batch(flat, tasks.repeat_interleave(count, dim=0), imitate)


def as_batch(rows: Transitions, tasks: Tensor, imitate: Tensor) -> Batch:
    return Batch(rows.obs, tasks, rows.action, rows.reward, rows.next_obs, (~rows.terminated).float(), imitate)


def _draw(high: int, count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(high, (count,), generator=generator, device=generator.device)
