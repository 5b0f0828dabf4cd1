"""Step one simulator a task, side by side, so that a policy acts on all of them in one batch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.logs import Transitions
from ..envs import Family
from ..errors import MetamodelError

Act = Callable[[Tensor], Tensor]  # [tasks, obs] -> [tasks, action]


class Simulators:
    def __init__(self, family: Family, tasks: np.ndarray) -> None:
        self.family, self.tasks = family, tasks
        self.envs = [family.make(family.unpack(task)) for task in tasks]
        self.obs = np.zeros((len(tasks), *family.spaces[0].shape), np.float32)
        self.ages = np.zeros(len(tasks), int)

    def reset(self, env: int, seed: int) -> None:
        self.obs[env], self.ages[env] = self.envs[env].reset(seed=seed)[0], 0

    def restart(self, which: Sequence[bool] | np.ndarray, rng: np.random.Generator) -> None:
        for env in np.flatnonzero(which):
            self.reset(int(env), int(rng.integers(2**31)))

    def step(self, action: Tensor, running: np.ndarray | None = None) -> Transitions:
        """One row a task. Rows of tasks that are not `running` hold no step."""
        actions, obs = action.numpy(), self.obs.copy()
        reward = np.zeros(len(obs), np.float32)
        terminated, truncated = np.zeros((2, len(obs)), bool)
        for env in range(len(obs)) if running is None else np.flatnonzero(running):
            try:
                self.obs[env], reward[env], terminated[env], truncated[env], _ = self.envs[env].step(actions[env])
            except Exception as error:
                raise MetamodelError(f"{self._name(int(env))} raised {type(error).__name__}: {error}") from error
        finite = np.isfinite(self.obs).all(1) & np.isfinite(reward)
        if not finite.all():
            raise MetamodelError(f"{self._name(int(finite.argmin()))} returned a NaN or an infinity")
        self.ages += 1
        truncated = (truncated | (self.ages >= self.family.episode_steps)) & ~terminated
        columns = obs, actions.copy(), reward, self.obs.copy(), terminated, truncated
        return Transitions(*map(torch.from_numpy, columns))

    def _name(self, env: int) -> str:
        return f"the environment of task {np.array2string(self.tasks[env], precision=3, threshold=6)}"

    @torch.no_grad()
    def episodes(
        self, act: Act, seeds: Sequence[int], observe: Callable[[Transitions, np.ndarray], None] | None = None
    ) -> list[Transitions]:
        """One episode in each task. `observe` is shown each step, and which of its rows are real."""
        for env, seed in enumerate(seeds):
            self.reset(env, seed)
        steps, running, lengths = [], np.ones(len(seeds), bool), np.zeros(len(seeds), int)
        while running.any():
            step = self.step(act(torch.from_numpy(self.obs)), running)
            if observe:
                observe(step, running)
            steps.append(step)
            lengths += running
            running = running & ~(step.terminated | step.truncated).numpy()
        envs = stack_steps(steps)
        return [envs.rows((env, slice(length))) for env, length in enumerate(lengths)]

    @torch.no_grad()
    def run(self, act: Act, length: int, rng: np.random.Generator) -> Transitions:
        """[tasks, length]: episodes back to back, of which the last may be cut short."""
        steps, ended = [], np.ones(len(self.envs), bool)
        for _ in range(length):
            self.restart(ended, rng)
            steps.append(self.step(act(torch.from_numpy(self.obs))))
            ended = (steps[-1].terminated | steps[-1].truncated).numpy()
        steps[-1] = steps[-1]._replace(truncated=~steps[-1].terminated)
        return stack_steps(steps)


def stack_steps(steps: Sequence[Transitions]) -> Transitions:
    """[tasks, time]"""
    return Transitions(*(torch.stack(columns, dim=1) for columns in zip(*steps, strict=True)))


def returns(episodes: Sequence[Transitions]) -> Tensor:
    return torch.stack([episode.reward.sum() for episode in episodes])


def random_actions(family: Family, generator: torch.Generator) -> Act:
    low, high = action_bounds(family)
    return lambda obs: low + (high - low) * torch.rand(len(obs), len(low), generator=generator)


def action_bounds(family: Family) -> tuple[Tensor, Tensor]:
    space = family.spaces[1]
    return torch.tensor(space.low, dtype=torch.float32), torch.tensor(space.high, dtype=torch.float32)
