"""Step one simulator a task, side by side, so that a policy acts on all of them in one batch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.history import Layout
from ..data.logs import Transitions
from ..envs import Family
from .checked_env import CheckedEnv

Act = Callable[
    [Tensor], Tensor
]  # [tasks, state] -> [tasks, action]; a state is the observation, then the family's memory


class Simulators:
    def __init__(self, family: Family, tasks: np.ndarray) -> None:
        self.family, self.tasks = family, tasks
        self.obs = np.zeros((len(tasks), *family.spaces[0].shape), np.float32)
        self.envs = [CheckedEnv(family, task) for task in tasks]
        self.ages = np.zeros(len(tasks), int)
        self.layout = behaviour_layout(family)
        self.states = torch.zeros(len(tasks), self.layout.size)

    def reset(self, env: int, seed: int) -> None:
        self.obs[env], self.ages[env] = self.envs[env].reset(seed), 0
        if not np.isfinite(self.obs[env]).all():
            raise self.envs[env].error("returned a NaN or an infinity in its observation from reset")
        low, high = action_bounds(self.family)
        self.states[env] = self.layout.at_rest(torch.from_numpy(self.obs[env]), torch.zeros_like(low).clamp(low, high))

    def restart(self, which: Sequence[bool] | np.ndarray, rng: np.random.Generator) -> None:
        for env in np.flatnonzero(which):
            self.reset(int(env), int(rng.integers(2**31)))

    def step(self, action: Tensor, running: np.ndarray | None = None) -> Transitions:
        """One row a task. Rows of tasks that are not `running` hold no step."""
        space = self.family.spaces[1]
        actions, obs = action.numpy().clip(space.low, space.high), self.obs.copy()
        reward = np.zeros(len(obs), np.float32)
        terminated, truncated = np.zeros((2, len(obs)), bool)
        for env in range(len(obs)) if running is None else np.flatnonzero(running):
            self.obs[env], reward[env], terminated[env], truncated[env] = self.envs[env].step(actions[env])
        for name, finite in (("observation", np.isfinite(self.obs).all(1)), ("reward", np.isfinite(reward))):
            if not finite.all():
                raise self.envs[finite.argmin()].error(f"returned a NaN or an infinity in its {name} from step")
        self.ages += 1
        truncated = (truncated | (self.ages >= self.family.episode_steps)) & ~terminated
        columns = obs, actions, reward, self.obs.copy(), terminated, truncated
        step = Transitions(*map(torch.from_numpy, columns))
        self.states = self.layout.shifted(self.states, step.action, step.next_obs).clone()
        return step

    @torch.no_grad()
    def episodes(
        self, act: Act, seeds: Sequence[int], observe: Callable[[Transitions, np.ndarray], None] | None = None
    ) -> list[Transitions]:
        """One episode in each task. `observe` is shown each step, and which of its rows are real."""
        for env, seed in enumerate(seeds):
            self.reset(env, seed)
        steps, running, lengths = [], np.ones(len(seeds), bool), np.zeros(len(seeds), int)
        while running.any():
            step = self.step(act(self.states), running)
            if observe:
                observe(step, running)
            steps.append(step)
            lengths += running
            running = running & ~(step.terminated | step.truncated).numpy()
        envs = Transitions.stack(steps)
        return [envs.rows((env, slice(length))) for env, length in enumerate(lengths)]

    @torch.no_grad()
    def run(self, act: Act, length: int, rng: np.random.Generator) -> Transitions:
        """[tasks, length]: episodes back to back, of which the last may be cut short."""
        steps, ended = [], np.ones(len(self.envs), bool)
        for _ in range(length):
            self.restart(ended, rng)
            steps.append(self.step(act(self.states)))
            ended = (steps[-1].terminated | steps[-1].truncated).numpy()
        steps[-1] = steps[-1]._replace(truncated=~steps[-1].terminated)
        return Transitions.stack(steps)


def behaviour_layout(family: Family) -> Layout:
    return Layout(family.spaces[0].shape[0], family.spaces[1].shape[0], history=family.memory)


def returns(episodes: Sequence[Transitions]) -> Tensor:
    return torch.stack([episode.reward.sum() for episode in episodes])


def random_actions(family: Family, generator: torch.Generator) -> Act:
    low, high = action_bounds(family)
    return lambda obs: low + (high - low) * torch.rand(len(obs), len(low), generator=generator)


def action_bounds(family: Family) -> tuple[Tensor, Tensor]:
    space = family.spaces[1]
    return torch.tensor(space.low, dtype=torch.float32), torch.tensor(space.high, dtype=torch.float32)
