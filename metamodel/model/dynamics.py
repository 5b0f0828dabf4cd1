"""The meta-model set to a task: the object that planners step."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..data.logs import Transitions
from ..errors import MetamodelError
from ..planners.checks import full_precision, torch_defaults
from ..planners.dynamics import Act, Path, Step
from ..planners.networks import ALL, Members, unless_identity
from .domain import common_rows
from .folded import FoldedEnsemble
from .predict import Array, Past, Rollout, as_tensor, band, sample_paths, state_of
from .residual import Residual
from .reward import Outlook, OwnReward, held
from .task import Novelty, TaskEstimate
from .world import Draw, Ensemble, Gaussian, WorldModel, spread, trust_of

Member = int | Literal["all"] | None

POOR, WORST_ROWS = 0.01, 1000  # the share of logged steps that earn less than the worst reward, and the rows it is of
REWARD_DRAWS = 16
ROLLOUT_ROWS = 128  # at once: bounds memory


class Prediction(NamedTuple):
    """The ensemble as one Gaussian, in the environment's units. Columns are the next observation, then the reward."""

    mean: Tensor  # [..., obs + 1]
    aleatoric: Tensor  # the variance that the members put down to noise
    epistemic: Tensor  # the variance between the members' means
    std: Tensor  # of both together, scaled so that 90% intervals held on validation tasks


class TaskDynamics(nn.Module):
    """Holds one task, or several side by side; then the first axis of every input is the task.

    Its `obs` are whole states, as `layout` has them.
    """

    z: Tensor  # [tasks, z]
    guesses: Tensor  # [members, tasks, z] each member's own idea of that
    tolerated: Tensor  # the disagreement up to which a step is wholly trusted
    motors: Tensor | None  # these are `Ensemble`'s, and are absent where they would change nothing
    obs_in: Tensor | None
    obs_out: Tensor | None
    _worst: Tensor | None = None  # [tasks], once it has been asked for
    context: Transitions | None = None  # that the estimate came from, for an agent to go on with
    outlook = Outlook()

    def __init__(
        self,
        world: WorldModel,
        z: Tensor,
        estimates: Sequence[TaskEstimate] = (),
        reward: OwnReward | None = None,
        tolerated: float = torch.inf,
        doubt: Tensor | float = 0.0,
        logged: Transitions | None = None,
    ) -> None:
        """`reward` takes the place of the learned one. `doubt` [members, tasks, z] moves each member's z.
        The worst reward is found among the `logged` rows."""
        super().__init__()
        self.world, self.estimates, self.own_reward, domain = world, list(estimates), reward, world.domain
        self.obs_size, self.action_size, self.members = domain.obs_size, domain.action_size, world.members
        self.layout, self._logged = domain.layout, logged
        self._can_end, symmetries = domain.can_end, [estimate.symmetry for estimate in estimates]
        motors = torch.stack([estimate.motors for estimate in estimates]) if estimates else None
        motors = None if motors is None else domain.unit_action_maps[symmetries] @ motors
        obs_in = domain.obs_maps[symmetries].mT.contiguous() if any(symmetries) else None
        residual = Residual.stack([estimate.residual for estimate in estimates])
        # As buffers, so that they move and are exported with the rest.
        known = {
            "z": z,
            "guesses": (z + doubt).expand(self.members, -1, -1).clone(),
            "tolerated": z.new_tensor(tolerated),
        }
        buffers: dict[str, Tensor | None] = {"motors": unless_identity(motors), "obs_in": obs_in, **known}
        buffers["obs_out"] = None if obs_in is None else torch.linalg.inv(obs_in).contiguous()
        for name, tensor in (buffers | (residual._asdict() if residual else {})).items():
            self.register_buffer(name, tensor)
        self._fold()
        self.register_load_state_dict_pre_hook(_before_loading)
        self.register_load_state_dict_post_hook(_after_loading)

    def _fold(self, own: bool = False) -> None:
        self.ensemble, self._worst = self._of_members(ALL, own), None
        self._parts = {(*range(self.members),): self.ensemble}
        self._folds: list[FoldedEnsemble] = []  # none until one is needed; `facing` shares the list
        self._steps_folded = own and len(self.z) == 1 and not self.own_reward
        if self._steps_folded:  # now, or they might first be asked for inside a transform of `torch.func`
            self._folded()
            self._worst_reward()

    def _folded(self) -> FoldedEnsemble:
        if not self._folds:
            with torch_defaults(), torch.no_grad():
                self._folds.append(FoldedEnsemble(self.ensemble))
        return self._folds[0]

    def _of_members(self, members: Members, own: bool = False) -> Ensemble:
        residual = Residual(*map(self.get_buffer, Residual._fields)) if "weights" in self._buffers else None
        return self.world.at(self.z, members, self.guesses, self.world.nets(members, own))._replace(
            motors=self.motors,
            mirror=None if self.obs_in is None or self.obs_out is None else (self.obs_in, self.obs_out),
            residual=residual._replace(weights=residual.weights[members]) if residual and members != ALL else residual,
        )

    def for_user(self, context: Transitions | None = None) -> Self:
        """With weights of its own, so that nothing done to it reaches the model."""
        self.world, self.context = deepcopy(self.world).requires_grad_(False), context
        self._fold(own=True)
        return self

    def facing(self, outlook: Outlook) -> Self:
        """The same model under a goal, a forecast and a disturbance."""
        own = copy(self)
        own.outlook, own._worst = outlook, None if self.own_reward else self._worst
        return own

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda` and the like."""
        super()._apply(fn, recurse)
        self._fold(own=True)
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
    def _estimate(self) -> TaskEstimate:
        if not self.estimates:
            raise MetamodelError("these dynamics were loaded from another task's weights, which hold no context")
        return self.estimates[0]

    @property
    def novelty(self) -> Novelty:
        """How unlike the training tasks the context's task is."""
        return self._estimate.novelty

    @property
    def explains_context(self) -> bool:
        """Whether, with its residual, it predicts the context as well as the model does that of a familiar task."""
        return self._estimate.explained

    @property
    def motor_map(self) -> Tensor:
        """[action, action]: a command `a` does here what `a @ motor_map` did in training, with both counted from the
        middle of their range."""
        estimate, domain = self._estimate, self.world.domain
        into_image = domain.unit_action_maps[estimate.symmetry] / domain.action.std[:, None]
        return into_image @ estimate.motors.to(into_image) @ torch.linalg.inv(into_image)

    @full_precision()
    def state(self, obs: Array, exogenous: Array | None = None, past: Past | None = None) -> Tensor:
        """[..., obs_size] from an observation [..., obs], the exogenous inputs beside it, and the `past` steps: arrays
        [..., steps, dim] under `obs`, `action` and `exogenous`, oldest first. With none, the system has rested."""
        return state_of(self.ensemble, self.z, obs, exogenous, past)

    def step(
        self,
        obs: Array,
        action: Array,
        member: Member = None,
        sample: bool = False,
        generator: torch.Generator | None = None,
        exogenous: Array | None = None,
    ) -> Step:
        """One step from obs [..., obs] under action [..., action]; differentiable in both.

        By default the ensemble's mean. `member` picks one member, or with "all" stacks them on a new first axis.
        With `sample`, the noise is drawn too, and so is each row's member if none is picked.
        `exogenous` inputs are those of the next state. Without them, the present ones are held.
        """
        if self._lacks_past(obs):
            step = self.step(self.state(obs), action, member, sample, generator)
            return step._replace(next_obs=self.world.domain.observed(step.next_obs))
        if not (generator is None or isinstance(generator, torch.Generator)) or not isinstance(sample, int | np.bool_):
            raise MetamodelError("sample must be true or false, and generator a torch.Generator or None")
        obs, action, shape = self._checked(obs, action)
        following = None if exogenous is None else self._exogenous(exogenous, shape).reshape(-1, self.layout.exogenous)
        with full_precision():
            if member is None and not sample and self._steps_folded and not torch.compiler.is_compiling():
                if len(shape) != 1:
                    obs, action = obs.reshape(-1, self.obs_size), action.reshape(-1, self.action_size)
                parts = self._folded().step(obs, action, following)
            else:
                member = self._member(member)
                parts = self._step(*self.as_rows(obs, action)[:2], following, member, sample, generator)
                shape = (self.members, *shape) if member == "all" else shape
            stake = None if torch.compiler.is_compiling() else self._stake(parts[1], task_axis=-3)
        if parts[1].ndim != 1 or len(shape) != 1:
            parts = parts[0].reshape(*shape, self.obs_size), *(part.reshape(shape) for part in parts[1:])
        next_obs, reward, logit, disagreement = parts
        trust = trust_of(disagreement, self.tolerated)
        stake = stake if stake is None or stake.shape == shape else stake.reshape(shape)
        return Step(next_obs, reward, self._terminated(next_obs, logit), disagreement, trust, stake)

    def _step(
        self,
        obs: Tensor,
        action: Tensor,
        following: Tensor | None,
        member: Member,
        sample: bool,
        generator: torch.Generator | None,
    ) -> tuple[Tensor, ...]:
        """The next state, reward, logit of termination and disagreement, of rows [1, tasks, rows, dim]."""
        draw = partial(Gaussian.sample, generator=generator) if sample else None
        following = None if following is None else following.view(*obs.shape[:-1], self.layout.exogenous)
        next_obs, logit, change = self.ensemble.step(obs, action, draw, following)
        parts, disagreement = [next_obs, self._reward(obs, action, next_obs, draw), logit], change.disagreement
        if member == "all":
            return *parts, disagreement.expand(self.members, -1, -1)
        if member is not None:
            return *(part[member] for part in parts), disagreement
        if sample:
            drawn = torch.randint(self.members, (1, *disagreement.shape, 1), generator=generator, device=self.device)
            return *(part.take_along_dim(drawn, dim=0) for part in parts), disagreement
        return *(part.mean(0) for part in parts), disagreement

    def _member(self, member: Any) -> Member:
        member = member.item() if isinstance(member, Tensor | np.ndarray) and np.prod(member.shape) == 1 else member
        is_named = isinstance(member, Integral | str | None) and not isinstance(member, bool)
        if not is_named or member not in (None, "all", *range(self.members)):
            raise MetamodelError(f"member must be from 0 to {self.members - 1}, 'all' or None, not {member!r}")
        return member

    def _stake(self, reward: Tensor, task_axis: int) -> Tensor | None:
        """How far each reward lies above the worst one of its task."""
        if (worst := self._worst_reward()) is None:
            return None
        return (reward - (worst if len(worst) == 1 else worst.view(-1, *[1] * (-1 - task_axis)))).relu()

    def _worst_reward(self) -> Tensor | None:
        if self._worst is None and self._logged is not None:
            with torch_defaults(), torch.no_grad():
                some = self._logged.rows(torch.arange(WORST_ROWS) * (self._logged.size - 1) // (WORST_ROWS - 1))
                rewards = self.rewards(Transitions(*(column.to(self.z) for column in some)))
                self._worst = worst_reward(rewards, self._can_end)
        return self._worst

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        """`step` with a plain tuple for a result, which is what `torch.export` can store."""
        return tuple(self.step(obs, action))

    def roll_out(
        self,
        obs: Tensor,
        act: Act,
        steps: int,
        generator: torch.Generator | None = None,
        first: int | None = None,
        with_trust: bool = False,
    ) -> Path:
        """Along the ensemble's mean from obs [tasks, rows, obs], with the action `act(step, obs)`.

        With a generator, trajectory sampling from [particles, tasks, rows, obs]. Particle `i` stays with the member
        `first + i`, counting round; with no `first`, it meets each member in turn. Small steps are bound by the number
        of operations, so the rewards wait, and are predicted in one batch. Trust takes a pass through every member, so
        that of the first particle stands for all.
        """
        shape, states, actions, taken, changes = obs.shape[:-1], [obs], [], [], []
        draw = partial(Gaussian.sample, generator=generator) if generator else None
        forecast, lasting = self.outlook.exogenous, self.outlook.disturbance
        following = [None] * steps if forecast is None else held(forecast, 1, steps).unbind()
        lasting = None if lasting is None else lasting / self.world.domain.change.std
        if self.own_reward and len(self.z) == 1 and not (generator or with_trust):
            return self._along_mean(obs, act, following, lasting)

        # The particles of one member share its products.
        turns = len(obs) // self.members if generator and len(obs) % self.members == 0 else 1

        def by_task(x: Tensor) -> Tensor:
            if not generator:
                return x.reshape(1, len(self.z), -1, x.shape[-1])
            return x if turns == 1 else x.unflatten(0, (turns, -1)).movedim(0, 2).flatten(2, 3)

        def merged(members: Tensor) -> Tensor:
            if not generator:
                return members.mean(0).view(*shape, -1)
            return members if turns == 1 else members.unflatten(2, (turns, -1)).movedim(2, 0).flatten(0, 1)

        with full_precision():
            for step in range(steps):
                actions.append(act(step, states[-1]))
                leader = step if first is None else first
                ensemble = self._part(leader, len(obs) // turns) if generator else self.ensemble
                ensemble = ensemble._replace(disturbance=lasting)
                given = by_task(states[-1]), by_task(actions[-1])
                next_obs, logit, change = ensemble.step(*given, draw, following[step])
                if with_trust:
                    changes.append(self.ensemble.step(states[-1][:1], actions[-1][:1]).change if generator else change)
                states.append(merged(next_obs))
                taken.append((*given, next_obs, logit))
            path, (*columns, logits) = torch.stack(states), zip(*taken, strict=True)
            if self.own_reward:
                reward = self.earned(path[:-1], torch.stack(actions), path[1:])
            else:
                rows = (torch.cat(column, dim=2) for column in columns)
                reward = self.world.domain.reward.restore(ensemble.reward(*rows).mean)
                reward = merged(reward.unflatten(2, (steps, -1)).permute(0, 1, 3, 2, 4).flatten(3)).movedim(-1, 0)
            ended = self._terminated(path[1:], merged(torch.cat(logits, -1)).movedim(-1, 0))
            if not with_trust:
                return Path(path[1:], reward, ended)
            trust = trust_of(torch.stack([change.disagreement for change in changes]), self.tolerated)
            trust = trust[:, None].expand_as(reward) if generator else trust.view(reward.shape)
            return Path(path[1:], reward, ended, trust, self._stake(reward, task_axis=-2))

    @full_precision()
    def _along_mean(self, obs: Tensor, act: Act, following: Sequence[Tensor | None], lasting: Tensor | None) -> Path:
        """`roll_out` where nothing is asked of single members, as by a controller in each of its decisions."""
        folded, states, actions, logits = self._folded(), [obs], [], []
        for step, exogenous in enumerate(following):
            actions.append(act(step, states[-1]))
            given = states[-1].reshape(-1, self.obs_size), actions[-1].reshape(-1, self.action_size)
            next_obs, logit, *_ = folded.advance(*given, exogenous, lasting)
            states.append(next_obs.view(obs.shape))
            logits.append(logit)
        path = torch.stack(states)
        reward = self.earned(path[:-1], torch.stack(actions), path[1:])
        return Path(path[1:], reward, self._terminated(path[1:], torch.stack(logits).view(reward.shape)))

    def earned(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """[steps, ..., tasks, rows] the rewards along paths [steps, ..., tasks, rows, dim] that begin now."""
        if not self.own_reward:
            shape = obs.movedim(-3, 0).shape[:-1]
            obs, action, next_obs = (x.movedim(-3, 0).flatten(1, -2)[None] for x in (obs, action, next_obs))
            return self._reward(obs, action, next_obs).mean(0).view(shape).movedim(0, -2)
        goal, before = self.outlook.goal, self.outlook.last_action
        if goal is not None:  # [steps, tasks, goal], laid out like the paths
            goal = held(goal, 0, len(obs)).unsqueeze(-2)
            goal = goal[:, 0] if obs.ndim == 3 else goal[(slice(None), *[None] * (obs.ndim - 4))]
        if self.layout.history:
            before = self.layout.last_action(obs[0])
        last = torch.cat([action[:1] if before is None else before.expand_as(action[:1]), action[:-1]])
        return self.own_reward(obs, action, next_obs, goal, last)

    def _part(self, first: int, count: int) -> Ensemble:
        members = tuple((first + index) % self.members for index in range(count))
        if members not in self._parts:
            with torch_defaults():
                self._parts[members] = self._of_members([*members])
        return self._parts[members]

    @full_precision()
    def predict(self, obs: Array, action: Array) -> Prediction:
        obs, action, shape = self.as_rows(self.state(obs) if self._lacks_past(obs) else obs, action)
        ensemble, domain, observed = self.ensemble, self.world.domain, self.layout.observed
        next_obs, _, change = ensemble.step(obs, action)
        reward = ensemble.reward(obs, action, next_obs)
        # The reward is read off the next state, so it inherits that state's noise.
        generator = torch.Generator(self.device).manual_seed(0)
        noise = torch.randn(REWARD_DRAWS, observed, generator=generator, dtype=self.z.dtype, device=self.device)
        shifts = (draw * (0.5 * change.log_variance).exp() * domain.change.std * domain.moving for draw in noise)
        shifts = (nn.functional.pad(shift, (0, self.obs_size - observed)) for shift in shifts)
        nearby = (next_obs + (shift if self.obs_out is None else shift @ self.obs_out) for shift in shifts)
        inherited = torch.stack([ensemble.reward(obs, action, drawn).mean - reward.mean for drawn in nearby])
        reward_variance = reward.log_variance.exp() + inherited.square().mean(0)

        variances = change.log_variance.exp().mean(0) * (domain.change.std * domain.moving) ** 2
        variances = variances if self.obs_out is None else variances @ self.obs_out.square()
        means = torch.cat([domain.observed(next_obs), domain.reward.restore(reward.mean)], dim=-1)
        aleatoric = torch.cat([variances, reward_variance.mean(0) * domain.reward.std.square()], dim=-1)
        epistemic = spread(means)
        parts = (means.mean(0), aleatoric, epistemic, (aleatoric + epistemic).sqrt() * self.world.interval_scale)
        return Prediction(*(part.reshape(*shape, observed + 1) for part in parts))

    @torch.no_grad()
    @full_precision()
    def rollout(
        self, obs: Array, actions: Array, level: float = 0.9, exogenous: Array | None = None, past: Past | None = None
    ) -> Rollout:
        """From obs [..., obs] under actions [..., steps, action]: the observation after each step, and a band that
        holds the true one with probability `level`. It goes on past a termination.

        `exogenous` [..., steps, k] are the inputs beside each action; the last row is held. `past` is as in `state`.
        A whole state may be given as `obs` instead.
        """
        actions = as_tensor("actions", actions, self.action_size, self.z)
        if isinstance(level, bool) or not isinstance(level, Real) or not 0 < float(level) < 1:
            raise MetamodelError(f"level must lie between 0 and 1, such as 0.9, not {level!r}")
        if actions.ndim < 2 or not actions.numel():
            raise MetamodelError(f"actions must be [..., steps, {self.action_size}], not {list(actions.shape)}")
        steps, forecast = actions.shape[-2], None if exogenous is None else torch.atleast_2d(self._exogenous(exogenous))
        if past is not None or np.shape(obs)[-1:] != (self.obs_size,):
            obs = self.state(obs, None if forecast is None else forecast[..., 0, :], past)
        obs = as_tensor("obs", obs, self.obs_size, self.z)[..., None, :]
        if not obs.numel():
            raise MetamodelError("obs has no rows")
        if forecast is None:
            forecast = obs[..., self.layout.observed : self.layout.present]
        obs, actions, shape = self.as_rows(obs, actions)
        forecast = _spread("exogenous", held(forecast.movedim(-2, 0), 0, steps).movedim(0, -2), shape)
        rows = obs.shape[2] * obs.shape[1] // steps, steps
        given = obs.reshape(*rows, -1)[:, 0], actions.reshape(*rows, -1), forecast.reshape(*rows, forecast.shape[-1])
        chunks = zip(*(each.split(ROLLOUT_ROWS) for each in given), strict=True)
        parts = zip(*(self._rollout(*chunk, level=float(level)) for chunk in chunks), strict=True)
        return Rollout(*(torch.cat(part).view(*shape, *part[0].shape[2:]) for part in parts))

    def _rollout(self, starts: Tensor, actions: Tensor, forecast: Tensor, level: float) -> Rollout:
        steps, forecast = actions.shape[1], forecast.transpose(0, 1)
        along = self.facing(self.outlook._replace(exogenous=forecast)).roll_out(
            starts, lambda i, _: actions[:, i], steps
        )
        mean, reward = self.world.domain.observed(along.next_obs).transpose(0, 1), along.reward.transpose(0, 1)
        paths = sample_paths(self.ensemble, self.members, starts, actions, held(forecast, 1, steps))
        scales = self.world.band_scales
        scale = scales[torch.arange(steps, device=self.device).clamp(max=len(scales) - 1)]
        return Rollout(mean, *band(paths, mean, level, scale), reward)

    def rewards(self, rows: Transitions) -> Tensor:
        """[tasks, rows] what real transitions [rows], in time order, earn in each task."""
        paths = (x[:, None, None].expand(-1, len(self.z), 1, -1) for x in (rows.obs, rows.action, rows.next_obs))
        return self.earned(*paths)[..., 0].T

    def _reward(self, obs: Tensor, action: Tensor, next_obs: Tensor, draw: Draw | None = None) -> Tensor:
        """[members or 1, tasks, rows, 1] of one step."""
        if self.own_reward:
            given = (x.expand(1, *next_obs.shape[:-1], -1) for x in (obs, action, next_obs))
            return self.earned(*given)[0, ..., None]
        reward = self.ensemble.reward(obs, action, next_obs)
        return self.world.domain.reward.restore(draw(reward) if draw else reward.mean)

    def _terminated(self, next_obs: Tensor, logit: Tensor) -> Tensor:
        if self._can_end:
            return self.world.domain.terminated(next_obs, logit)
        return torch.zeros_like(logit, dtype=torch.bool)

    def as_rows(self, obs: Array, action: Array) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        """Both as [1, tasks, rows, dim], and the leading shape they came in."""
        (obs, action, shape), rows = self._checked(obs, action), (1, len(self.z), -1)
        return obs.reshape(*rows, self.obs_size), action.reshape(*rows, self.action_size), shape

    def _checked(self, obs: Array, action: Array) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        """Both as tensors of one leading shape, and that shape."""
        name, like = "obs" if self.layout.is_plain else "obs (a whole state, from `dynamics.state`)", self.z
        obs, action = as_tensor(name, obs, self.obs_size, like), as_tensor("action", action, self.action_size, like)
        shape = obs.shape[:-1]
        if shape != action.shape[:-1]:
            try:
                shape = common_rows(obs, action)
            except RuntimeError as error:
                raise MetamodelError(f"obs {[*obs.shape]} and action {[*action.shape]} differ in rows") from error
            obs, action = obs.expand(*shape, -1), action.expand(*shape, -1)
        return obs, action, tuple(shape)

    def _exogenous(self, values: Array, shape: tuple[int, ...] | None = None) -> Tensor:
        tensor = as_tensor("exogenous", values, self.layout.exogenous, self.z)
        return tensor if shape is None else _spread("exogenous", tensor, shape)

    def _lacks_past(self, obs: Array) -> bool:
        """Whether this is a bare observation, which a model with history takes to have rested."""
        if not self.layout.history or self.layout.exogenous or np.shape(obs)[-1:] != (self.layout.observed,):
            return False
        warnings.warn(
            f"this model sees {self.layout.history} past steps, and takes a bare observation to have rested there; "
            "to go on from step to step, start from `dynamics.state(obs, past=...)`",
            stacklevel=3,
        )
        return True


def worst_reward(rewards: Tensor, can_end: bool) -> Tensor:
    """[...] a poor one among `rewards` [..., rows]. Where episodes can end, it is no better than ending one."""
    poor = rewards.quantile(POOR, dim=-1)
    return poor.clamp(max=0) if can_end else poor


def _spread(name: str, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    try:
        return values.expand(*shape, -1)
    except RuntimeError as error:
        raise MetamodelError(f"{name} {[*values.shape]} does not go with rows of shape {[*shape]}") from error


def _before_loading(dynamics: TaskDynamics, weights: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    if not torch.equal(weights.get(f"{prefix}z", dynamics.z).to(dynamics.z), dynamics.z):
        dynamics.estimates, dynamics.context = [], None


def _after_loading(dynamics: TaskDynamics, _: object) -> None:
    dynamics._fold(own=True)
