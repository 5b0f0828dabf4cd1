"""Learn a policy by the gradient of its return through a model: short-horizon actor-critic (SHAC; Xu et al., 2022).

Each update goes `horizon` steps further along rollouts that last about `length`. With k how far the model is trusted
in a step, d termination, and V_worst the value of a poor reward for ever, the return of a step is

    G = k (r + discount (1 - d) ((1 - lambda) Q(s', a') + lambda G')) + (1 - k) V_worst

The actor ascends G with lambda = 1, and the critic regresses on it with lambda = `TRACE`. k is 1 where the model has
data, so that nothing holds the policy back there, and falls with the distance from it and the members' disagreement.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .actor_critic import VALUE_SCALE, ActorCritic
from .dynamics import Dynamics, EnsembleDynamics, Path, sampled_path
from .policy import Policy
from .sac import lr_factor
from .settings import ImaginationSettings
from .soap import Soap
from .support import Ground, draw

TRACE = 0.95
ROW_CLIP = 3.0  # times the critic's median slope: one rollout through a contact must not decide an update
SATURATION, SATURATION_COST = 2.0, 0.01  # before its tanh, an action beyond this has no gradient to come back by
CRITIC_STEPS, CRITIC_BATCH, CRITIC_RATE = 3, 512, 5e-3  # in each update
WARM_UP, RAMP = 0.1, 10  # the share of the updates in which the critic alone learns; and the actor's first, short ones
# The noise that a wary learner adds to the model's own, whose errors have heavier tails than it knows; and the
# trust that a step loses where the members disagree twice as much as is usual.
EXTRA_NOISE, DISTRUST = 0.4, 0.03
OVERSTEP_COST = 0.03  # the trust that a step loses at a limit, and again for each further margin beyond it


class Window(NamedTuple):
    """`horizon` steps of every rollout. States and actions have one more, for where they end."""

    path: Path  # with rewards in the critic's units
    trust: Tensor
    states: Tensor
    means: Tensor  # of the actions, before their noise and their tanh
    actions: Tensor


class PolicyLearner(nn.Module):
    """Trains the actor and the critics of `net`, in place. Its optimisers' state is saved like any module's."""

    def __init__(self, net: ActorCritic, settings: ImaginationSettings) -> None:
        super().__init__()
        self.net, self.settings = net, settings
        self.actor = Soap(net.actor, weight_decay=0, momentum=0.7, turn_every=10)
        self.critics = Soap(net.critics, weight_decay=0)
        self.obs: Tensor | None = None  # where the rollouts have got to

    def improve(
        self,
        policy: Policy,
        dynamics: Dynamics,
        ground: Ground,
        updates: int,
        generator: torch.Generator,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`policy` is `net`, as it is wired to the tasks of `dynamics`."""
        for step in range(updates):
            self.update(policy, dynamics, ground, step, updates, generator)
            advance(1)

    @torch.enable_grad()
    def update(
        self, policy: Policy, dynamics: Dynamics, ground: Ground, step: int, updates: int, generator: torch.Generator
    ) -> dict[str, float]:
        """The `step`-th of `updates`, counting from 0. Returns some measures of it."""
        net, settings, factor = self.net, self.settings, lr_factor(step, updates)
        if self.obs is None:
            particles = (dynamics.members,) if isinstance(dynamics, EnsembleDynamics) else ()
            rollouts = settings.rollouts_for(net.action_size)
            rows = max(1, round(rollouts / len(policy.tasks) / max(particles, default=1)))
            self.obs = draw(ground.starts, (*particles, len(policy.tasks), rows), generator)
        worst = ground.worst_reward / net.reward_scale / (1 - settings.discount)
        actor_step = step - int(WARM_UP * updates)

        net.actor.requires_grad_(actor_step >= 0)
        path, trust, states, means, actions = self._roll_out(policy, dynamics, ground, self.obs, generator)
        last_value = net.q(states[-1], actions[-1]).amin(0).expand_as(trust)
        gain = lambda_returns(path, trust, last_value, worst, settings.discount, trace=1)[0].mean() / settings.horizon
        actor_loss = SATURATION_COST * (means.abs() - SATURATION).relu().square().sum(-1).mean() - gain
        if actor_step >= 0:
            self.actor.minimise(
                actor_loss, settings.learning_rate * factor * min(1, (actor_step + 1) / RAMP), actor_step
            )
        net.actor.requires_grad_(False)

        with torch.no_grad():
            targets = lambda_returns(
                path, trust, net.q(states[1:], actions[1:]).amin(0), worst, settings.discount, TRACE
            )
            survival = (trust * ~path.terminated).cumprod(0)
            goes_on = survival[-1] * (1 - settings.horizon / settings.length)
            goes_on = torch.rand(goes_on.shape, generator=generator, device=goes_on.device) < goes_on
            self.obs = path.next_obs[-1].where(goes_on[..., None], draw(ground.starts, goes_on.shape, generator))
            reached = torch.cat([torch.ones_like(survival[:1]), survival[:-1]]) > 0.1
            examples = states[:-1][reached], actions[:-1][reached], targets[reached]
        return {
            "actor_loss": actor_loss.item(),
            "critic_loss": self._fit_critics(*examples, step, factor, generator),
            "imagined_reward": (path.reward[reached].mean() * net.reward_scale).item(),
            "survival": survival[-1].mean().item(),
        }

    def restart(self, tasks: slice, ground: Ground, generator: torch.Generator) -> None:
        """Begins the rollouts of these tasks anew."""
        if self.obs is not None:
            self.obs[..., tasks, :, :] = draw(ground.starts, self.obs[..., tasks, :, :].shape[:-1], generator)

    def _roll_out(
        self, policy: Policy, dynamics: Dynamics, ground: Ground, start: Tensor, generator: torch.Generator
    ) -> Window:
        net, settings, taken, caps = self.net, self.settings, [], []
        actor = net.actor.weights()

        def clipped(gradient: Tensor) -> Tensor:
            """Backwards, the first is the critic's. In chaos a rollout's own would grow from there without end."""
            sizes = (gradient * net.obs_scaler.std).norm(dim=-1, keepdim=True) + 1e-20
            caps.append(ROW_CLIP * sizes.median())
            return gradient * (torch.minimum(caps[-1], max(caps[:2])) / sizes).clamp(max=1)

        def act(_: int, obs: Tensor) -> Tensor:
            if obs.requires_grad:
                obs.register_hook(clipped)
            state = policy.inputs(obs)
            mean = actor(state[None])[0, ..., : net.action_size]
            noise = torch.randn(mean.shape, generator=generator, device=mean.device)
            taken.append((obs, state, mean, action := torch.add(mean, noise, alpha=settings.noise).tanh()))
            return policy.command(action)

        path = sampled_path(dynamics, start, act, settings.horizon, generator, 1 + EXTRA_NOISE * ground.is_wary)
        act(settings.horizon, path.next_obs[-1])
        obs, states, means, actions = map(torch.stack, zip(*taken, strict=True))

        # Disagreement takes a pass through every member, so one step of each rollout stands for all.
        one = torch.randint(settings.horizon, (1, *start.shape[:-1], 1), generator=generator, device=start.device)
        obs, command = obs.take_along_dim(one, 0)[0], policy.command(actions.take_along_dim(one, 0)[0])
        uncertainty = dynamics.step(obs.movedim(-3, 0), command.movedim(-3, 0)).uncertainty.movedim(0, -2)
        distrust = DISTRUST * (uncertainty / ground.usual_uncertainty - 1).relu()
        trust = (ground.is_wary * (ground.support.known(path.next_obs).clamp(min=1e-12).log() - distrust)).exp()
        if limits := ground.limits:
            overstep = 1 + limits.beyond(path.next_obs) / limits.margins[-1].clamp(min=1e-2)
            trust = trust / (1 + OVERSTEP_COST * overstep.relu().sum(-1))
        return Window(path._replace(reward=path.reward / net.reward_scale), trust, states, means, actions)

    def _fit_critics(
        self, states: Tensor, actions: Tensor, targets: Tensor, step: int, factor: float, generator: torch.Generator
    ) -> float:
        self.net.critics.requires_grad_()
        batches = torch.randint(
            len(states), (CRITIC_STEPS, min(CRITIC_BATCH, len(states))), generator=generator, device=states.device
        )
        for index, rows in enumerate(batches):
            loss = ((self.net.q(states[rows], actions[rows]) - targets[rows]) / VALUE_SCALE).square().mean()
            self.critics.minimise(loss, CRITIC_RATE * factor, CRITIC_STEPS * step + index)
        self.net.critics.requires_grad_(False)
        return loss.item()


def lambda_returns(path: Path, trust: Tensor, values: Tensor, worst: Tensor, discount: float, trace: float) -> Tensor:
    """[steps, ...] G of each step, from the `values` of the states that the steps lead to."""
    weights = trust * discount * ~path.terminated
    own = trust * (path.reward - worst) + worst + weights * (1 - trace) * values
    returns = [values[-1]]
    for now, weight in zip(own.unbind()[::-1], (trace * weights).unbind()[::-1], strict=True):
        returns.append(torch.addcmul(now, weight, returns[-1]))
    return torch.stack(returns[:0:-1])
