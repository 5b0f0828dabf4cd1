"""The last few steps of an episode, from which an agent makes its state."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.history import Layout
from ..data.logs import Transitions
from ..planners.policy import Agent


@dataclass
class Recent:
    """Its tensors are [tasks, dim]."""

    layout: Layout
    state: Tensor | None = None
    action: Tensor | None = None
    """That was taken in `state`."""
    steps: int = 0
    """Of the episode, before `state`."""
    is_open: bool = False
    """The agent has acted in `state`, and has not been shown what came of it."""
    trail: Tensor | None = None
    """[steps, 2 state + action] the latest transitions of one task, if they are wanted."""

    def move_on(self, readings: Tensor, at_rest: Callable[[Tensor], Tensor], kept: int = 0) -> Tensor:
        """The state with these readings, one step on. At an episode's start, `at_rest` makes it.

        So many transitions are `kept` in the trail.
        """
        if self.state is None or self.action is None or len(self.state) != len(readings):
            self.state, self.action, self.steps, self.trail = at_rest(readings), None, 0, None
            return self.state
        state = self.layout.shifted(self.state, self.action, readings)
        if kept and len(state) == 1 and self.steps >= self.layout.least_known:
            step = torch.cat([self.state, self.action, state], dim=1)
            self.trail = step if self.trail is None else torch.cat([self.trail[1 - kept :], step])
        self.state, self.steps = state, self.steps + 1
        return state

    def observed(self, step: Transitions, at_rest: Callable[[Tensor], Tensor]) -> Transitions:
        """A row of readings as one of states; or no row, while too much of its past is only assumed."""
        if self.is_open and self.state is not None and len(self.state) == 1:
            state = self.state = torch.cat([step.obs, self.state[:, self.layout.present :]], dim=1)
        else:  # another controller acted
            state = self.move_on(step.obs, at_rest)
        self.action, self.is_open = None if step.terminated else step.action, False
        step = step._replace(obs=state, next_obs=self.layout.shifted(state, step.action, step.next_obs))
        return step if self.steps >= self.layout.least_known or step.terminated else step.rows(slice(0))


def remembering(agent: Agent, layout: Layout, low: Tensor, high: Tensor) -> Agent:
    """One that decides on states, for a simulator's observations. Before an episode, no command was given."""
    if not layout.history:
        return agent
    return _Remembering(agent, layout, torch.zeros_like(low).clamp(low, high)).limited(layout.observed, low, high)


class _Remembering(Agent):
    def __init__(self, inner: Agent, layout: Layout, idle: Tensor) -> None:
        self.inner, self.layout, self.idle, self.device = inner, layout, idle.to(inner.device), inner.device
        self.recent = Recent(self.layout)

    def reset(self) -> None:
        self.inner.reset()
        self.recent = Recent(self.layout)

    def decide(self, obs: Tensor) -> Tensor:
        state = self.recent.move_on(obs.clone(), lambda first: self.layout.at_rest(first, self.idle))
        self.recent.action = self.inner.decide(state)
        return self.recent.action
