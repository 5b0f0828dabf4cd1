"""The replay buffer of a SAC that is told its task."""

import numpy as np
import torch
from torch import Tensor

from ..data.logs import Transitions
from ..envs import Family
from ..planners.sac import Batch
from .simulators import behaviour_layout


class Replay:
    """The latest `capacity` steps of each simulator, as [envs, time], sampled with n-step returns."""

    def __init__(self, family: Family, num_envs: int, capacity: int) -> None:
        self.posture_cost, self.capacity, self.added = family.posture_cost, capacity, 0
        self.layout = behaviour_layout(family)
        obs, action = (self.layout.size,), (self.layout.action,)
        kinds = [(shape, np.float32) for shape in (obs, action, (), obs)] + [((), np.bool_)] * 2
        self._columns = [np.zeros((num_envs, capacity, *shape), kind) for shape, kind in kinds]
        self.data = Transitions(*map(torch.from_numpy, self._columns))
        self._cost, self._task = np.zeros((num_envs, capacity), np.float32), np.zeros((num_envs, capacity), int)
        self._features = torch.zeros(0)

    def set_tasks(self, features: Tensor) -> None:
        """The simulators' tasks [envs, features] from here on."""
        self._features = torch.cat([self._features, features])

    def add(self, steps: Transitions) -> None:
        """[envs, time]"""
        num_envs, length = steps.reward.shape
        times = (self.added + np.arange(length)) % self.capacity
        for stored, column in zip(self._columns, steps, strict=True):
            stored[:, times] = column.numpy()
        self._cost[:, times] = self.posture_cost(steps.next_obs[..., : self.layout.observed].numpy().copy())
        self._task[:, times] = len(self._features) - num_envs + np.arange(num_envs)[:, None]
        self.added += length

    def sample(self, count: int, n_step: int, discount: float, generator: torch.Generator) -> Batch:
        """Each row spans `n_step` steps, or fewer where its episode or the replay ends."""
        obs, action, reward, next_obs, terminated, truncated = (x.reshape(-1, *x.shape[2:]) for x in self._columns)
        held, cost = min(self.added, self.capacity), self._cost.ravel()
        env, time = np.divmod(torch.randint(len(self._cost) * held, (count,), generator=generator).numpy(), held)
        time += self.added - held
        first = last = env * self.capacity + time % self.capacity
        total, weight = reward[first] - cost[first], np.ones(count, np.float32)
        for _ in range(1, n_step):
            goes_on = ~(terminated[last] | truncated[last]) & (time + 1 < self.added)
            time += goes_on
            last = env * self.capacity + time % self.capacity
            weight[goes_on] *= discount
            total += goes_on * weight * (reward[last] - cost[last])
        task, bootstrap = self._features.numpy()[self._task.ravel()[first]], weight * ~terminated[last]
        columns = obs[first], task, action[first], total, next_obs[last], bootstrap, np.zeros_like(total)
        return Batch(*map(torch.from_numpy, columns))
