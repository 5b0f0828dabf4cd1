"""The meta-model set to a task: the object that planners step."""

from collections.abc import Callable, Sequence
from copy import copy
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ..data.logs import Transitions
from ..errors import MetamodelError
from ..model.correction import Correction, corrected
from ..model.domain import Domain
from ..model.world import Ensemble, Outcome, WorldModel, spread
from ..planners.checks import real_numbers, torch_defaults
from ..planners.dynamics import Path, Step
from ..planners.networks import ALL, Members
from .inference import Novelty, TaskEstimate
from .paths import Rollout, band, sample_paths

REWARD_DRAWS = 16
ROLLOUT_ROWS = 128  # at once: bounds memory

Reward = Callable[[Tensor, Tensor, Tensor], Tensor]  # (obs, action, next_obs), each [..., dim] -> [...]


class Prediction(NamedTuple):
    """The ensemble as one Gaussian, in the environment's units. Columns are the next observation, then the reward."""

    mean: Tensor  # [..., obs + 1]
    aleatoric: Tensor  # the variance that the members put down to noise
    epistemic: Tensor  # the variance between the members' means, and of the correction
    std: Tensor  # of both together, scaled so that 90% intervals held on validation tasks


class Mirror(nn.Module):
    """A task outside the training range may be the mirror image of one inside it. The model and the policy then work
    on that image. These are each task's symmetry, as matrices that multiply [..., tasks, rows, dim] from the right."""

    obs_in: Tensor
    obs_out: Tensor
    action_in: Tensor
    action_out: Tensor

    def __init__(self, domain: Domain, symmetries: list[int]) -> None:
        super().__init__()
        for name, maps in (("obs", domain.obs_maps), ("action", domain.action_maps)):
            self.register_buffer(f"{name}_in", maps[symmetries].mT.contiguous())
            self.register_buffer(f"{name}_out", torch.linalg.inv(maps[symmetries]).mT.contiguous())


class Buffers(nn.Module):
    """Holds a `Correction`, so that it moves and is exported with the rest."""

    def __init__(self, correction: Correction) -> None:
        super().__init__()
        for name, tensor in correction._asdict().items():
            self.register_buffer(name, tensor)

    def correction(self) -> Correction:
        return Correction(*(self.get_buffer(name) for name in Correction._fields))


class TaskDynamics(nn.Module):
    """Holds one task, or several side by side; then the first axis of every input is the task."""

    z: Tensor  # [tasks, z]

    def __init__(
        self, world: WorldModel, z: Tensor, estimates: Sequence[TaskEstimate] = (), reward: Reward | None = None
    ) -> None:
        """`reward` takes the place of the learned one."""
        super().__init__()
        self.world, self.estimates, self.own_reward = world, list(estimates), reward
        self.register_buffer("z", z)
        self.corrections = None
        if any(corrections := [estimate.acted_on.correction for estimate in estimates]):
            self.corrections = Buffers(Correction.stack([each or Correction.none(world) for each in corrections]))
        symmetries = [estimate.symmetry for estimate in estimates]
        self.mirror = Mirror(world.domain, symmetries) if any(symmetries) else None
        self.obs_size, self.action_size, self.members = world.domain.obs_size, world.domain.action_size, world.members
        self._can_end = world.domain.can_end
        self._fold()

    def _fold(self) -> None:
        self._ensemble = self._of_members(ALL)
        self._doubting = self._of_members(ALL, doubts=True) if self.corrections else self._ensemble
        self._parts: dict[tuple[int, int], Ensemble] = {}  # by the first member that takes part, and their number

    def _of_members(self, members: Members, doubts: bool = False) -> Ensemble:
        correction = self.corrections.correction() if self.corrections else None
        return corrected(self.world, self.z, correction, members, doubts)

    def for_user(self) -> Self:
        """With weights of its own, so that nothing done to it reaches the model."""
        self.world = _copied(self.world)
        self._fold()
        return self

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
        return self.world.domain.action_low.clone()

    @property
    def action_high(self) -> Tensor:
        return self.world.domain.action_high.clone()

    @property
    def novelty(self) -> Novelty:
        """How unlike the training tasks the context's task is."""
        return self.estimates[0].novelty

    @property
    def explains_context(self) -> bool:
        """Whether, with its correction, it predicts the context as well as the model does that of a familiar task."""
        return self.estimates[0].acted_on.explained

    @property
    def motor_map(self) -> Tensor:
        """[action, action]: a command `a` does here what `a @ motor_map` did in training."""
        if not self.corrections:
            return torch.eye(self.action_size).to(self.z)
        motors = self.corrections.correction().motors[0]
        return self.mirror.action_in[0] @ motors @ self.mirror.action_out[0] if self.mirror else motors.clone()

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
        obs, action, shape = self.as_rows(obs, action)
        if not (generator is None or isinstance(generator, torch.Generator)) or not isinstance(sample, int | np.bool_):
            raise MetamodelError("sample must be true or false, and generator a torch.Generator or None")
        member = member.item() if isinstance(member, Tensor | np.ndarray) and np.prod(member.shape) == 1 else member
        is_named = isinstance(member, Integral | str | None) and not isinstance(member, bool)
        if not is_named or member not in (None, "all", *range(self.members)):
            raise MetamodelError(f"member must be from 0 to {self.members - 1}, 'all' or None, not {member!r}")
        *parts, change = self._members(self._doubting, obs, action, sample, generator)
        disagreement = (change.epistemic.mean(-1) + 1e-12).sqrt()
        if member == "all":
            shape, disagreement = (self.members, *shape), disagreement.expand(self.members, -1, -1)
        elif member is not None:
            parts = [part[member] for part in parts]
        elif sample:
            drawn = torch.randint(self.members, (1, *disagreement.shape, 1), generator=generator, device=self.device)
            parts = [part.take_along_dim(drawn, dim=0) for part in parts]
        else:
            parts = [part.mean(0) for part in parts]
        next_obs, reward, logit = parts[0].reshape(*shape, self.obs_size), *(part.reshape(shape) for part in parts[1:])
        return Step(next_obs, reward, self._terminated(next_obs, logit), disagreement.reshape(shape))

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        """`step` with a plain tuple for a result, which is what `torch.export` can store."""
        return tuple(self.step(obs, action))

    def follow_mean(self, obs: Tensor, act: Callable[[int, Tensor], Tensor], steps: int) -> Path:
        """Along the ensemble's mean from obs [tasks, rows, obs], with the action `act(step, obs)`.

        Small steps are bound by the number of operations, so the rewards wait, and are predicted in one batch.
        """
        ensemble, start, taken = self._ensemble, obs.shape, []
        obs = obs.reshape(len(self.z), -1, self.obs_size)
        for step in range(steps):
            action = act(step, obs.view(start)).reshape(len(self.z), -1, self.action_size)
            members, logit = ensemble.advance(*self._mirrored(obs[None], action[None]))
            taken.append((obs, action, members, logit))
            obs = self._unmirrored(members.sum(0) / self.members)
        obs, action, members, logit = (torch.cat(part, dim=-2) for part in zip(*taken, strict=True))
        if self.own_reward:
            reward = self._own_reward(obs, action, self._unmirrored(members))
        else:
            reward = ensemble.domain.reward.restore(ensemble.reward(*self._mirrored(obs, action), members).mean)
        next_obs, reward = self._unmirrored(members.mean(0)), reward.mean(0)[..., 0]
        parts = next_obs, reward, self._terminated(next_obs, logit.mean(0)[..., 0] if self._can_end else reward)
        by_step = (part.unflatten(1, (steps, -1)).transpose(0, 1) for part in parts)
        return Path(*(part.reshape(steps, *start[:-1], *part.shape[3:]) for part in by_step))

    def step_particles(self, obs: Tensor, action: Tensor, generator: torch.Generator, first: int = 0) -> Step:
        """Trajectory sampling on [particles, tasks, rows, dim]: each row goes through one member, always the same.

        A plan's particles are spread over the members. `first` says which one takes the first particle.
        """
        particles, used = len(obs), min(len(obs), self.members)
        turns = -(-particles // used)
        if turns * used > particles:
            obs, action = (torch.cat([x, x[: turns * used - particles]]) for x in (obs, action))

        def by_member(x: Tensor) -> Tensor:
            return x if turns == 1 else x.unflatten(0, (turns, used)).permute(1, 2, 0, 3, 4).flatten(2, 3)

        def by_particle(x: Tensor) -> Tensor:
            return x if turns == 1 else x.unflatten(2, (turns, -1)).movedim(2, 0).flatten(0, 1)[:particles]

        if (part := (first % self.members, used)) not in self._parts:
            with torch_defaults():
                self._parts[part] = self._of_members([(first + i) % self.members for i in range(used)])
        outcome = self._members(self._parts[part], by_member(obs), by_member(action), True, generator)
        next_obs, reward, logit = by_particle(outcome.next_obs), *(by_particle(x)[..., 0] for x in outcome[1:3])
        return Step(next_obs, reward, self._terminated(next_obs, logit), torch.zeros_like(reward))

    @torch.autocast("cpu", enabled=False)
    def predict(self, obs: ArrayLike | Tensor, action: ArrayLike | Tensor) -> Prediction:
        obs, action, shape = self.as_rows(obs, action)
        ensemble, domain = self._doubting, self.world.domain
        obs, action = self._mirrored(obs, action)
        next_obs, _, _, change = ensemble.step(obs, action)
        reward = ensemble.reward(obs, action, next_obs)
        # The reward is read off the next state, so it inherits that state's noise.
        generator = torch.Generator(self.device).manual_seed(0)
        noise = torch.randn(REWARD_DRAWS, self.obs_size, generator=generator, dtype=self.z.dtype, device=self.device)
        nearby = (domain.advance(obs, change.mean + draw * (0.5 * change.log_variance).exp()) for draw in noise)
        inherited = torch.stack([ensemble.reward(obs, action, drawn).mean - reward.mean for drawn in nearby])
        reward_variance = reward.log_variance.exp() + inherited.square().mean(0)

        doubt = torch.zeros_like(change.mean[0]) if change.doubt is None else change.doubt
        variances = torch.stack([change.log_variance.exp().mean(0), doubt]) * (domain.change.std * domain.moving) ** 2
        if self.mirror:
            next_obs, variances = next_obs @ self.mirror.obs_out, variances @ self.mirror.obs_out.square()
        means = torch.cat([next_obs, domain.reward.restore(reward.mean)], dim=-1)
        aleatoric = torch.cat([variances[0], reward_variance.mean(0) * domain.reward.std.square()], dim=-1)
        epistemic = spread(means) + nn.functional.pad(variances[1], (0, 1))
        parts = (means.mean(0), aleatoric, epistemic, (aleatoric + epistemic).sqrt() * self.world.interval_scale)
        return Prediction(*(part.reshape(*shape, self.obs_size + 1) for part in parts))

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def rollout(self, obs: ArrayLike | Tensor, actions: ArrayLike | Tensor, level: float = 0.9) -> Rollout:
        """From obs [..., obs] under actions [..., steps, action]: the observation after each step, and a band that
        holds the true one with probability `level`. It goes on past a termination."""
        obs, actions = self._tensor("obs", obs, self.obs_size), self._tensor("actions", actions, self.action_size)
        if isinstance(level, bool) or not isinstance(level, Real) or not 0 < float(level) < 1:
            raise MetamodelError(f"level must lie between 0 and 1, such as 0.9, not {level!r}")
        if actions.ndim < 2 or not actions.numel() or not obs.numel():
            raise MetamodelError(f"actions must be [..., steps, {self.action_size}], not {list(actions.shape)}")
        steps = actions.shape[-2]
        obs, actions, shape = self.as_rows(obs[..., None, :], actions)
        starts, actions = obs.reshape(-1, steps, self.obs_size)[:, 0], actions.reshape(-1, steps, self.action_size)
        chunks = zip(starts.split(ROLLOUT_ROWS), actions.split(ROLLOUT_ROWS), strict=True)
        parts = zip(*(self._rollout(*chunk, float(level)) for chunk in chunks), strict=True)
        return Rollout(*(torch.cat(part).view(*shape, *part[0].shape[2:]) for part in parts))

    def _rollout(self, starts: Tensor, actions: Tensor, level: float) -> Rollout:
        steps = actions.shape[1]
        mean, reward, _ = (part.transpose(0, 1) for part in self.follow_mean(starts, lambda i, _: actions[:, i], steps))
        persistence = self.corrections.correction().persistence[0] if self.corrections else mean.new_zeros(())
        paths = sample_paths(self._doubting, self.members, *self._mirrored(starts, actions, 0), persistence)
        scales = self.world.band_scales
        scale = scales[torch.arange(steps, device=self.device).clamp(max=len(scales) - 1)]
        return Rollout(mean, *band(self._unmirrored(paths, 0), mean, level, scale), reward)

    def surprise(self, rows: Transitions, other: "TaskDynamics | None" = None) -> Tensor:
        """[rows] the mean squared standard score of the change of state, or the reward's if that is more. With
        `other`, of its errors in this one's standard deviations. Each task takes an equal run of the rows."""
        (errors, variances), moving = self._errors(rows), self.world.domain.moving
        squares = ((other._errors(rows)[0] if other else errors).square() / variances).nan_to_num(0)
        of_reward = squares[:, -1] * (self.world.structure.reward != "shared")
        return torch.maximum(squares[:, :-1] @ moving / moving.sum().clamp(min=1), of_reward)

    def _errors(self, rows: Transitions) -> tuple[Tensor, Tensor]:
        """[rows, obs + 1] standardised, and the variances that it expects of them."""
        domain, (obs, action, _) = self.world.domain, self.as_rows(rows.obs, rows.action)
        next_obs = self._mirrored(rows.next_obs.view_as(obs), action)[0]
        obs, action = self._mirrored(obs, action)
        parts = self._doubting.change(obs, action), self._doubting.reward(obs, action, next_obs)
        true = torch.cat([domain.change(next_obs - obs)[0].flatten(0, 1), domain.reward(rows.reward[:, None])], dim=-1)
        mean = torch.cat([part.mean.mean(0) for part in parts], dim=-1).flatten(0, 1)
        variances = torch.cat([part.log_variance.exp().mean(0) + part.epistemic for part in parts], dim=-1)
        return true - mean, variances.flatten(0, 1)

    def _members(
        self, ensemble: Ensemble, obs: Tensor, action: Tensor, sample: bool, generator: torch.Generator | None
    ) -> Outcome:
        if torch.is_autocast_enabled(kind := "cuda" if obs.is_cuda else "cpu"):  # it would round states, too
            with torch.autocast(kind, enabled=False):
                return self._members(ensemble, obs, action, sample, generator)
        outcome = ensemble.step(*self._mirrored(obs, action), sample, generator)
        outcome = outcome._replace(next_obs=self._unmirrored(outcome.next_obs))
        return outcome._replace(reward=self._own_reward(obs, action, outcome.next_obs)) if self.own_reward else outcome

    def _own_reward(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        assert self.own_reward
        return self.own_reward(*(x.expand(*next_obs.shape[:-1], -1) for x in (obs, action, next_obs)))[..., None]

    def _terminated(self, next_obs: Tensor, logit: Tensor) -> Tensor:
        if self._can_end:
            return self.world.domain.terminated(next_obs, logit)
        return torch.zeros_like(logit, dtype=torch.bool)

    def _mirrored(self, obs: Tensor, action: Tensor, task: int | slice = ALL) -> tuple[Tensor, Tensor]:
        return (obs @ self.mirror.obs_in[task], action @ self.mirror.action_in[task]) if self.mirror else (obs, action)

    def _unmirrored(self, obs: Tensor, task: int | slice = ALL) -> Tensor:
        return obs @ self.mirror.obs_out[task] if self.mirror else obs

    def as_rows(self, obs: ArrayLike | Tensor, action: ArrayLike | Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        """Both as [1, tasks, rows, dim], and the leading shape they came in."""
        obs, action = self._tensor("obs", obs, self.obs_size), self._tensor("action", action, self.action_size)
        shape = obs.shape[:-1]
        if shape != action.shape[:-1]:
            try:
                shape = torch.broadcast_shapes(shape, action.shape[:-1])
            except RuntimeError as error:
                raise MetamodelError(f"obs {[*obs.shape]} and action {[*action.shape]} differ in rows") from error
            obs, action = obs.expand(*shape, -1), action.expand(*shape, -1)
        rows = 1, len(self.z), -1
        return obs.reshape(*rows, self.obs_size), action.reshape(*rows, self.action_size), tuple(shape)

    def _tensor(self, name: str, values: ArrayLike | Tensor, size: int) -> Tensor:
        is_real = isinstance(values, Tensor) and not values.is_complex()
        tensor: Any = values if is_real else torch.from_numpy(np.array(real_numbers(name, values), float))
        if tensor.ndim == 0 or tensor.shape[-1] != size:
            raise MetamodelError(f"{name} must be [..., {size}], not {list(tensor.shape)}")
        return tensor.to(self.z)


def checked_reward(reward: Reward, logged: Transitions) -> Reward:
    """The user's function, given tensors of its own. A few logged rows show its faults before any practice."""

    def checked(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        value = reward(obs.clone(), action.clone(), next_obs.clone())
        if not isinstance(value, Tensor) or value.shape != obs.shape[:-1] or value.is_complex():
            got = f"of shape {[*value.shape]}" if isinstance(value, Tensor) else type(value).__name__
            raise MetamodelError(f"for obs {[*obs.shape]}, reward must return a tensor {[*obs.shape[:-1]]}, not {got}")
        if not value.isfinite().all():
            raise MetamodelError("reward returned a NaN or an infinity; it is also given states beyond the logs")
        return value.to(obs)

    rows = logged.rows(torch.arange(2 * 3 * 7, device=logged.obs.device).view(2, 3, 7) % logged.size)
    try:
        checked(rows.obs, rows.action, rows.next_obs)
    except (TypeError, IndexError, RuntimeError, AttributeError, ValueError) as error:
        advice = "reward must be a function of three tensors [..., dim]: obs, action and next_obs"
        raise error if isinstance(error, MetamodelError) else MetamodelError(f"{advice} ({error})") from error
    return checked


def _copied(module: Any) -> Any:
    """`deepcopy` would take a fifth as long as inferring the task."""
    own = copy(module)
    vars(own).update({name: held.copy() for name, held in vars(module).items() if isinstance(held, dict | set)})
    for name, child in module.named_children():
        setattr(own, name, _copied(child))
    for name, weights in module.named_parameters(recurse=False):
        setattr(own, name, nn.Parameter(weights.detach().clone(), requires_grad=False))
    for name, buffer in module.named_buffers(recurse=False):
        setattr(own, name, buffer.clone())
    return own
