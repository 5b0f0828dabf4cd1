"""The meta-model set to a task: the object that planners step."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ..errors import MetamodelError
from ..planners.dynamics import Step
from .belief import Belief, Novelty
from .folded import Folded, Outcome
from .frames import Frames
from .world import WorldModel, spread

REWARD_DRAWS = 16


class Prediction(NamedTuple):
    """The ensemble as one Gaussian, in the environment's units. Columns are the next observation, then the reward."""

    mean: Tensor  # [..., obs + 1]
    aleatoric: Tensor  # the variance that the members put down to noise
    epistemic: Tensor  # the variance between the members' means
    std: Tensor  # of both together, scaled so that 90% intervals held on validation tasks


class TaskDynamics(nn.Module):
    """Holds one task, or several side by side; then the first axis of every input is the task."""

    z: Tensor  # [tasks, z]

    def __init__(self, world: WorldModel, z: Tensor, beliefs: Sequence[Belief] = ()) -> None:
        super().__init__()
        self.world, self.beliefs = world, list(beliefs)
        self.register_buffer("z", z)
        frames = [belief.frame for belief in beliefs]
        self.frames = Frames(world.domain, frames) if any(frames) else None
        self.obs_size, self.action_size, self.members = world.domain.obs_size, world.domain.action_size, world.members
        self._can_end = world.domain.can_end
        self._fold()

    def _fold(self) -> None:
        self._folded = {self.members: Folded(self.world, self.z, self.members)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda` and the like."""
        super()._apply(fn, recurse)
        self._fold()
        return self

    @property
    def device(self) -> torch.device:
        return self.z.device

    @property
    def action_low(self) -> Tensor:
        return self.world.domain.action_low

    @property
    def action_high(self) -> Tensor:
        return self.world.domain.action_high

    @property
    def novelty(self) -> Novelty:
        """How far the context's task is from the training tasks, and how well the model explains it."""
        return self.beliefs[0].novelty

    def step(
        self,
        obs: ArrayLike | Tensor,
        action: ArrayLike | Tensor,
        member: int | Literal["all"] | None = None,
        sample: bool = False,
        generator: torch.Generator | None = None,
    ) -> Step:
        """One step from obs [..., obs] under action [..., action]; differentiable in both.

        By default the ensemble's mean. `member` picks one member, or with "all" stacks them on a new first axis.
        With `sample`, the noise is drawn too, and so is each row's member if none is picked.
        """
        obs, action, shape = self._rows(obs, action)
        if isinstance(member, bool | float) or member not in (None, "all", *range(self.members)):
            raise MetamodelError(f"member must be from 0 to {self.members - 1}, 'all' or None, not {member!r}")
        *parts, change = self._members(obs, action, self.members, sample, generator)
        disagreement = (spread(change).mean(-1) + 1e-12).sqrt()
        if member == "all":
            shape, disagreement = (self.members, *shape), disagreement.expand(self.members, -1)
        elif member is not None:
            parts = [part[member] for part in parts]
        elif sample:
            drawn = torch.randint(self.members, (1, change.shape[1], 1), generator=generator, device=self.device)
            parts = [part.take_along_dim(drawn, dim=0) for part in parts]
        else:
            parts = [part.mean(0) for part in parts]
        next_obs, reward, logit = parts[0].reshape(*shape, self.obs_size), *(part.reshape(shape) for part in parts[1:])
        return Step(next_obs, reward, self._terminated(next_obs, logit), disagreement.reshape(shape))

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        """`step` with a plain tuple for a result, which is what `torch.export` can store."""
        return tuple(self.step(obs, action))

    def step_particles(self, obs: Tensor, action: Tensor, generator: torch.Generator) -> Step:
        """Trajectory sampling on [particles, tasks, rows, dim]: each row goes through one member, always the same.

        A plan's particles are spread over the members. With fewer particles than members, the first members serve.
        """
        particles, used = len(obs), min(len(obs), self.members)
        turns = -(-particles // used)
        if turns * used > particles:
            obs, action = (torch.cat([x, x[: turns * used - particles]]) for x in (obs, action))
        tasks, rows = obs.shape[1:3]

        def by_member(x: Tensor) -> Tensor:
            return x.unflatten(0, (turns, used)).permute(1, 2, 0, 3, 4).reshape(used, -1, x.shape[-1])

        def by_particle(x: Tensor) -> Tensor:
            return x.reshape(used, tasks, turns, rows, -1).movedim(2, 0).flatten(0, 1)[:particles]

        outcome = self._members(by_member(obs), by_member(action), used, True, generator)
        next_obs, reward, logit = by_particle(outcome.next_obs), *(by_particle(x)[..., 0] for x in outcome[1:3])
        return Step(next_obs, reward, self._terminated(next_obs, logit), torch.zeros_like(reward))

    def predict(self, obs: ArrayLike | Tensor, action: ArrayLike | Tensor) -> Prediction:
        obs, action, shape = self._rows(obs, action)
        world, domain = self.world, self.world.domain
        obs, action = (self._by_task(x) for x in self._in_frame(obs, action))
        change, _ = world.change(obs, action, self.z)
        next_obs = domain.advance(obs, change.mean)
        reward = world.reward(obs, action, next_obs, self.z)
        # The reward is read off the next state, so it inherits that state's noise.
        generator = torch.Generator(self.device).manual_seed(0)
        noise = torch.randn(REWARD_DRAWS, self.obs_size, generator=generator, device=self.device)
        nearby = (domain.advance(obs, change.mean + draw * (0.5 * change.log_variance).exp()) for draw in noise)
        inherited = torch.stack([world.reward(obs, action, drawn, self.z).mean - reward.mean for drawn in nearby])
        reward_variance = reward.log_variance.exp() + inherited.square().mean(0)

        variance = change.log_variance.exp() * (domain.change.std * domain.moving).square()
        if self.frames:
            next_obs, variance = next_obs @ self.frames.obs_out, variance @ self.frames.obs_out.square()
        means = torch.cat([next_obs, domain.reward.restore(reward.mean[..., None])], dim=-1)
        aleatoric = torch.cat([variance, reward_variance[..., None] * domain.reward.std.square()], dim=-1).mean(0)
        std = (aleatoric + spread(means)).sqrt() * world.interval_scale
        parts = (means.mean(0), aleatoric, spread(means), std)
        return Prediction(*(part.reshape(*shape, self.obs_size + 1) for part in parts))

    def _members(
        self, obs: Tensor, action: Tensor, count: int, sample: bool, generator: torch.Generator | None
    ) -> Outcome:
        if count not in self._folded:
            self._folded[count] = Folded(self.world, self.z, count)
        outcome = self._folded[count].step(*self._in_frame(obs, action), sample, generator)
        if self.frames:
            return outcome._replace(next_obs=self._turned(outcome.next_obs, self.frames.obs_out))
        return outcome

    def _terminated(self, next_obs: Tensor, logit: Tensor) -> Tensor:
        if self._can_end:
            return self.world.domain.terminated(next_obs, logit)
        return torch.zeros_like(logit, dtype=torch.bool)

    def _in_frame(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        if self.frames:
            return self._turned(obs, self.frames.obs_in), self._turned(action, self.frames.action_in)
        return obs, action

    def _turned(self, x: Tensor, matrices: Tensor) -> Tensor:
        return (self._by_task(x) @ matrices).flatten(1, 2)

    def _by_task(self, x: Tensor) -> Tensor:
        return self._folded[self.members].by_task(x)

    def _rows(self, obs: ArrayLike | Tensor, action: ArrayLike | Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        """Both as [1, tasks * rows, dim], and the leading shape they came in."""
        obs, action = self._tensor("obs", obs, self.obs_size), self._tensor("action", action, self.action_size)
        shape = obs.shape[:-1]
        if shape != action.shape[:-1]:
            try:
                shape = torch.broadcast_shapes(shape, action.shape[:-1])
            except RuntimeError as error:
                raise MetamodelError(f"obs {[*obs.shape]} and action {[*action.shape]} differ in rows") from error
            obs, action = obs.expand(*shape, -1), action.expand(*shape, -1)
        return obs.reshape(1, -1, self.obs_size), action.reshape(1, -1, self.action_size), tuple(shape)

    def _tensor(self, name: str, values: ArrayLike | Tensor, size: int) -> Tensor:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.float32))
        if tensor.ndim == 0 or tensor.shape[-1] != size:
            raise MetamodelError(f"{name} must be [..., {size}], not {list(tensor.shape)}")
        return tensor.to(self.device, torch.float32)
