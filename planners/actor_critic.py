"""The networks of a task-conditioned policy and of its critics."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from .networks import Scaler, StackedMLP, Weights

VALUE_SCALE = 10.0  # values are sums of many rewards; this spares the critics a slow climb
LOG_STD_FLOOR, LOG_STD_SPAN = -5.0, 5.5


class ActorCritic(nn.Module):
    """A tanh-Gaussian policy and its critics. A state is the standardised observation, then the task."""

    reward_scale: Tensor
    log_temperature: Tensor
    goal_scaler: Scaler | None

    def __init__(
        self, obs_size: int, task_size: int, action_size: int, width: int, generator: torch.Generator, critics: int = 2
    ) -> None:
        super().__init__()
        self.obs_scaler, self.action_scaler = Scaler(obs_size), Scaler(action_size)
        self.register_buffer("reward_scale", torch.ones(()))
        self.register_buffer("log_temperature", torch.tensor(0.1).log())
        state_size, self.action_size = obs_size + task_size, action_size
        self.actor = StackedMLP(1, [state_size, width, width, 2 * action_size], generator)
        self.critics = StackedMLP(critics, [state_size + action_size, width, width, 1], generator, layer_norm=True)
        self.register_module("goal_scaler", None)
        self.requires_grad_(False)

    def told_a_goal(self, size: int) -> "ActorCritic":
        """A copy whose task ends in a goal of this size, which as yet changes nothing."""
        own, state_size = deepcopy(self), self.actor.shapes[0][1]
        if not own.goal_scaler:
            own.goal_scaler = Scaler(size).to(self.reward_scale.device)
            own.actor.add_inputs(state_size, size)
            own.critics.add_inputs(state_size, size)
        return own

    def with_weights(self, weights: dict[str, Tensor]) -> "ActorCritic":
        """A copy with another one's `state_dict`."""
        own = self.told_a_goal(len(weights["goal_scaler.mean"])) if "goal_scaler.mean" in weights else deepcopy(self)
        own.load_state_dict(weights)
        return own

    def state(self, obs: Tensor, task: Tensor) -> Tensor:
        return torch.cat([self.obs_scaler.clipped(obs), task], dim=-1)

    def gaussian(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and log standard deviation of the action before its tanh."""
        mean, raw = self.actor(state[None])[0].chunk(2, dim=-1)
        return mean, torch.sigmoid(raw + 1.3) * LOG_STD_SPAN + LOG_STD_FLOOR

    def q(self, state: Tensor, action: Tensor, critics: Weights | None = None) -> Tensor:
        """[critics, ...] for actions in [-1, 1], in units of `reward_scale`."""
        return VALUE_SCALE * (critics or self.critics.weights())(torch.cat([state, action], dim=-1)[None]).squeeze(-1)

    def expect(self, rewards: Tensor, discount: float) -> None:
        """Makes the critics start again from the value of the mean of `rewards`, whatever their size and offset."""
        self.reward_scale.copy_(rewards.std(correction=0) + 1e-6 * rewards.abs().mean() + 1e-12)
        weight, bias = self.critics.layers(self.critics.flat.detach())[-1]
        weight.zero_()
        bias.fill_(rewards.mean() / self.reward_scale / (1 - discount) / VALUE_SCALE)

    def act(self, obs: Tensor, task: Tensor, noise: Tensor | None = None) -> Tensor:
        """[..., action]: the policy's mode, or its sample for standard normal `noise`."""
        mean, log_std = self.gaussian(self.state(obs, task))
        return self.action_scaler.restore(torch.tanh(mean if noise is None else mean + log_std.exp() * noise))
