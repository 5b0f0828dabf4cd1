"""Learn a policy by the gradient of its return through a model: short-horizon actor-critic (SHAC; Xu et al., 2022).

Each update goes `horizon` steps further along rollouts that last about `length`. With k the model's trust in a step,
d termination, and V_worst the value of a poor reward for ever, the return of a step is

    G = k (r + discount (1 - d) ((1 - lambda) Q(s', a') + lambda G')) + (1 - k) V_worst

The actor ascends G with lambda = 1, through k too, and the critic regresses on it with lambda = `TRACE`. k is 1 where
the model has data, so nothing holds the policy back there.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .actor_critic import VALUE_SCALE, ActorCritic
from .dynamics import EnsembleDynamics, Path
from .limits import Limits
from .policy import Policy
from .sac import lr_factor
from .settings import ImaginationSettings
from .soap import Soap

TRACE = 0.95
ROW_CLIP = 3.0  # times the critic's median slope: one rollout through a contact must not decide an update
SATURATION, SATURATION_COST = 2.0, 0.01  # before its tanh, an action beyond this has no gradient to come back by
CRITIC_STEPS, CRITIC_BATCH = 3, 1024  # in each update
WARM_UP = 0.08  # the share of the updates in which the critic alone learns; and then that of the actor's short ones
OVERSTEP_COST = 0.03  # the trust that a step loses at a limit, and again for each further margin beyond it


class Window(NamedTuple):
    """`horizon` steps of every rollout. States and actions have one more, for where they end."""

    path: Path  # with rewards in the critic's units
    trust: Tensor
    states: Tensor
    means: Tensor  # of the actions, before their noise and their tanh
    actions: Tensor


class PolicyLearner(nn.Module):
    """Trains the actor and the critics of `net`, in place. Its optimisers' state is saved like any module's.

    Rollouts begin at `starts` [rows, obs], and earn `worst_reward` at every step once they have lost the model's trust.
    """

    def __init__(
        self,
        net: ActorCritic,
        settings: ImaginationSettings,
        starts: Tensor,
        worst_reward: float,
        limits: Limits | None = None,
    ) -> None:
        super().__init__()
        self.net, self.settings, self.limits = net, settings, limits
        self.starts, self.worst_reward = starts, worst_reward
        self.actor = Soap(net.actor, weight_decay=0, momentum=0.7, turn_every=20)
        self.critics = Soap(net.critics, weight_decay=0, turn_every=80)
        self.obs: Tensor | None = None  # [members, tasks, rows, obs] where the rollouts have got to

    @torch.enable_grad()
    def update(
        self, policy: Policy, dynamics: EnsembleDynamics, step: int, updates: int, generator: torch.Generator
    ) -> dict[str, Tensor]:
        """The `step`-th of `updates`, counting from 0. `policy` is `net`, as it is wired to the tasks of `dynamics`.
        Returns some measures of the update."""
        net, settings, rate = self.net, self.settings, self.settings.learning_rate * lr_factor(step, updates)
        if self.obs is None:
            shape = dynamics.members, len(policy.tasks)
            rows = max(1, round(settings.rollouts_for(net.action_size) / shape[0] / shape[1]))
            self.obs = draw(self.starts, (*shape, rows), generator)
        worst = self.worst_reward / net.reward_scale / (1 - settings.discount)
        warm_up, critics = int(WARM_UP * updates), net.critics.weights(reduced=True)

        net.actor.requires_grad_(step >= warm_up)
        path, trust, states, means, actions = self._roll_out(policy, dynamics, self.obs, generator)
        last_value = net.q(states[-1], actions[-1], critics).amin(0).expand_as(trust)
        gain = lambda_returns(path, trust, last_value, worst, settings.discount, trace=1)[0].mean() / settings.horizon
        actor_loss = SATURATION_COST * (means.abs() - SATURATION).relu().square().sum(-1).mean() - gain
        if step >= warm_up:
            self.actor.minimise(actor_loss, rate * min(1, (step + 1 - warm_up) / (warm_up + 1)), step - warm_up)
        net.actor.requires_grad_(False)

        with torch.no_grad():
            values = net.q(states[1:], actions[1:], critics).amin(0)
            targets = lambda_returns(path, trust, values, worst, settings.discount, TRACE)
            survival = (trust * ~path.terminated).cumprod(0)
            goes_on = survival[-1] * (1 - settings.horizon / settings.length)
            goes_on = torch.rand(goes_on.shape, generator=generator, device=goes_on.device) < goes_on
            self.obs = path.next_obs[-1].where(goes_on[..., None], draw(self.starts, goes_on.shape, generator))
            reached = torch.cat([torch.ones_like(survival[:1]), survival[:-1]])
            examples = [x.flatten(0, 3) for x in (states[:-1].detach(), actions[:-1].detach(), targets, reached)]
        return {
            "actor_loss": actor_loss.detach(),
            "critic_loss": self._fit_critics(examples, step, rate, generator),
            "imagined_reward": (reached * path.reward.detach()).sum() / reached.sum() * net.reward_scale,
            "survival": survival[-1].mean(),
        }

    def restart(self, tasks: slice, generator: torch.Generator) -> None:
        """Begins the rollouts of these tasks anew."""
        if self.obs is not None:
            self.obs[:, tasks] = draw(self.starts, self.obs[:, tasks].shape[:-1], generator)

    def _roll_out(
        self, policy: Policy, dynamics: EnsembleDynamics, start: Tensor, generator: torch.Generator
    ) -> Window:
        net, settings, taken, caps = self.net, self.settings, [], []
        actor = net.actor.weights(reduced=True)

        def clipped(gradient: Tensor) -> Tensor:
            """Backwards, the first is the critic's. In chaos a rollout's own would grow from there without end."""
            sizes = (gradient * net.obs_scaler.std).norm(dim=-1, keepdim=True) + 1e-20
            caps.append(ROW_CLIP * sizes.median())
            return gradient * (caps[-1].minimum(torch.stack(caps[:2]).max()) / sizes).clamp(max=1)

        def act(_: int, obs: Tensor) -> Tensor:
            if obs.requires_grad:
                obs.register_hook(clipped)
            state = policy.inputs(obs)
            mean = actor(state[None])[0, ..., : net.action_size]
            noise = torch.randn(mean.shape, generator=generator, device=mean.device)
            taken.append((obs, state, mean, action := torch.add(mean, noise, alpha=settings.noise).tanh()))
            return policy.command(action)

        path = dynamics.roll_out(start, act, settings.horizon, generator)
        act(settings.horizon, path.next_obs[-1])
        obs, states, means, actions = map(torch.stack, zip(*taken, strict=True))

        # Trust takes a pass through every member, so one step of each rollout stands for all.
        one = torch.randint(settings.horizon, (1, *start.shape[:-1], 1), generator=generator, device=start.device)
        obs, command = obs.take_along_dim(one, 0)[0], policy.command(actions.take_along_dim(one, 0)[0])
        trust = dynamics.step(obs.transpose(0, 1), command.transpose(0, 1)).trust.transpose(0, 1).expand_as(path.reward)
        if limits := self.limits:
            overstep = 1 + limits.beyond(path.next_obs) / limits.margins[-1].clamp(min=1e-2)
            trust = trust / (1 + OVERSTEP_COST * overstep.relu().sum(-1))
        return Window(path._replace(reward=path.reward / net.reward_scale), trust, states, means, actions)

    def _fit_critics(self, examples: list[Tensor], step: int, rate: float, generator: torch.Generator) -> Tensor:
        """On states, actions, their targets, and the chance that a rollout has reached each."""
        critics, count = self.net.critics.requires_grad_(), len(examples[0])
        shape = CRITIC_STEPS, min(CRITIC_BATCH, count)
        for index, rows in enumerate(torch.randint(count, shape, generator=generator, device=generator.device)):
            state, action, target, reached = (column[rows] for column in examples)
            error = (self.net.q(state, action, critics.weights(reduced=True)) - target) / VALUE_SCALE
            self.critics.minimise(loss := (reached * error.square()).mean(), rate, CRITIC_STEPS * step + index)
        critics.requires_grad_(False)
        return loss.detach()


def lambda_returns(path: Path, trust: Tensor, values: Tensor, worst: Tensor, discount: float, trace: float) -> Tensor:
    """[steps, ...] G of each step, from the `values` of the states that the steps lead to."""
    weights = trust * discount * ~path.terminated
    own = trust * (path.reward - worst) + worst + weights * (1 - trace) * values
    returns = [values[-1]]
    for now, weight in zip(own.unbind()[::-1], (trace * weights).unbind()[::-1], strict=True):
        returns.append(torch.addcmul(now, weight, returns[-1]))
    return torch.stack(returns[:0:-1])


def draw(rows: Tensor, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return rows[torch.randint(len(rows), shape, generator=generator, device=rows.device)]
