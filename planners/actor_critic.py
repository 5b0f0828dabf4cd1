"""A task-conditioned policy with its critics, and the experience they learn from."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .networks import Scaler, StackedMLP, Weights

VALUE_SCALE = 10.0  # values are sums of many rewards; this spares the critics a slow climb
LOG_STD_FLOOR, LOG_STD_SPAN = -5.0, 5.5


class Batch(NamedTuple):
    """Rows of experience, in the environment's own units."""

    obs: Tensor  # [B, obs]
    task: Tensor  # [B, task]
    action: Tensor  # [B, action]
    reward: Tensor  # [B]
    next_obs: Tensor  # [B, obs]
    bootstrap: Tensor  # [B] weight of the next value before discounting: 0 after termination, 1 at a time limit
    imitate: Tensor  # [B] weight of the row's action in the behaviour regulariser

    def rows(self, index: Tensor | slice) -> "Batch":
        return Batch(*(column[index] for column in self))

    @staticmethod
    def join(batches: "list[Batch]") -> "Batch":
        return Batch(*(torch.cat(columns) for columns in zip(*batches, strict=True)))


class ActorCritic(nn.Module):
    """A tanh-Gaussian policy and two critics on (observation, task)."""

    reward_scale: Tensor
    log_temperature: Tensor

    def __init__(self, obs_size: int, task_size: int, action_size: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.obs_scaler, self.action_scaler = Scaler(obs_size), Scaler(action_size)
        self.register_buffer("reward_scale", torch.ones(()))
        self.register_buffer("log_temperature", torch.tensor(0.1).log())
        state_size = obs_size + task_size
        self.actor = StackedMLP(1, [state_size, width, width, 2 * action_size], generator)
        self.critics = StackedMLP(2, [state_size + action_size, width, width, 1], generator, layer_norm=True)

    def state(self, obs: Tensor, task: Tensor) -> Tensor:
        return torch.cat([self.obs_scaler.clipped(obs), task], dim=-1)

    def gaussian(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and log standard deviation of the action before its tanh."""
        mean, raw = self.actor(state[None])[0].chunk(2, dim=-1)
        return mean, bounded_log_std(raw)

    def act(self, obs: Tensor, task: Tensor, noise: Tensor | None = None) -> Tensor:
        """[..., action]: the policy's mode, or its sample for standard normal `noise`."""
        mean, log_std = self.gaussian(self.state(obs, task))
        return self.action_scaler.restore(torch.tanh(mean if noise is None else mean + log_std.exp() * noise))

    def mode(self, obs: Tensor, task: Tensor, actor: Weights) -> Tensor:
        """`act` without noise, for a caller that takes many steps and keeps `self.actor.weights()`."""
        state = self.state(obs, task)
        out = actor.run(state.view(1, -1, state.shape[-1]))
        size = out.shape[-1] // 2
        return self.action_scaler.restore(out[..., :size].tanh()).view(*state.shape[:-1], size)

    def value(self, obs: Tensor, task: Tensor) -> Tensor:
        """[...]: the lower critic's value of following the policy, in units of reward."""
        state = self.state(obs, task)
        values = self.critics(torch.cat([state, self.gaussian(state)[0].tanh()], dim=-1)[None])
        return values[..., 0].amin(0) * (VALUE_SCALE * self.reward_scale)


def bounded_log_std(raw: Tensor) -> Tensor:
    return torch.sigmoid(raw + 1.3) * LOG_STD_SPAN + LOG_STD_FLOOR
