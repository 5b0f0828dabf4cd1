"""A task as the model imagines it: where rollouts start, what they promise, and a policy's learning in them."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from ..data.logs import Logs, Transitions
from ..model.dynamics import TaskDynamics
from ..model.reward import Objective, Outlook
from ..model.task import TaskEstimate
from ..planners.actor_critic import ActorCritic
from ..planners.learner import PolicyLearner, draw
from ..planners.policy import Policy
from .choice import Rewards
from .estimator import spread_through
from .trained import SAMPLE, TrainedModel

TRIALS, LONGEST = 8, 240  # of a promise: rollouts in each member, and their steps
SEARCH_NOISE, SEARCH_RATE = 0.8, 4  # on actions, and a factor on the rate, while a policy looks for a new reward
GOALS, GOAL_UPDATES = 14, 3  # that a policy learns for side by side, and the updates after which others are drawn


class ImaginedTask:
    """From an estimate and the task's `own` steps. If the reward has a goal, `goals` [goals, goal] are those to learn
    for, and the first is the present one."""

    def __init__(
        self,
        model: TrainedModel,
        estimate: TaskEstimate,
        own: Transitions,
        objective: Objective,
        goals: Tensor | None = None,
    ) -> None:
        # A residual was fitted to one gait, and would hold the policy to it. Doubt about the estimate would only make
        # the policy timid: it is told each better one as that comes.
        estimate = estimate._replace(residual=None)
        self.model, self.estimate, self.objective, self.goals = model, estimate, objective, goals
        present = Outlook(None if goals is None else goals[None, :1])
        self.dynamics = model.dynamics([estimate], objective.reward, is_sure=True).facing(present)
        logged, logged_firsts = logged_sample(model.memory), first_states(model.memory.data)
        if estimate.symmetry:  # the logs, as they would look in this task
            domain = model.world.domain
            obs_map, action_map = (
                torch.linalg.inv(x[estimate.symmetry]).T for x in (domain.obs_maps, domain.action_maps)
            )
            obs, next_obs, logged_firsts = (x @ obs_map for x in (logged.obs, logged.next_obs, logged_firsts))
            logged = logged._replace(obs=obs, action=logged.action @ action_map, next_obs=next_obs)
        self.firsts = first_states(own) if own.size else logged_firsts
        self.starts = starts_among([logged_firsts, self.firsts], [logged.obs, own.obs])
        self.rewards = self._for_goals(torch.Generator(model.device).manual_seed(0)).rewards(logged).flatten()
        self.scale = Rewards.of(self.rewards, model.world.domain.can_end)

    def policy(self, net: ActorCritic, dynamics: TaskDynamics | None = None) -> Policy:
        dynamics = dynamics or self.dynamics
        policy, goal = self.model.wired(dynamics.estimates, net), dynamics.outlook.goal
        policy.bounds = self.objective.bounds or policy.bounds
        return policy if goal is None else policy.aiming(goal[0])

    def promise(self, net: ActorCritic, steps: int, generator: torch.Generator, noise: float = 0.0) -> float:
        """The mean reward of a step in an episode of so many. A step that has lost half its trust earns the worst.
        After `LONGEST` steps, it goes on as in the second half."""
        policy, start = self.policy(net), draw(self.firsts, (self.dynamics.members, 1, TRIALS), generator)
        taken = []

        def act(_: int, obs: Tensor) -> Tensor:
            taken.append((obs, action := policy.with_noise(policy.action(obs), noise, generator)))
            return action

        path = self.dynamics.roll_out(start, act, min(steps, LONGEST), generator)
        obs, actions = map(torch.stack, zip(*taken, strict=True))
        is_trusted = self.dynamics.step(obs, actions).trust > 0.5
        is_alive = path.terminated.cumsum(0) == path.terminated
        rewards = (is_alive * path.reward.where(is_trusted, self.scale.worst)).flatten(1).mean(1)
        return rewards[len(rewards) // 2 :].mean().lerp(rewards.mean(), len(rewards) / steps).item()

    def improved(
        self, start: ActorCritic, is_new_reward: bool, updates: int, generator: torch.Generator, advance: Callable
    ) -> ActorCritic:
        """A copy that has learned. For a new reward the critic starts anew, and as many updates of a wide search
        come first."""
        settings, goals = self.model.config.imagination, self.goals
        net = deepcopy(start) if goals is None else start.told_a_goal(goals.shape[1])
        phases = [settings]
        if is_new_reward:
            net.expect(self.rewards, settings.discount)
            if net.goal_scaler and goals is not None:
                net.goal_scaler.fit(goals)
            phases.insert(0, replace(settings, noise=SEARCH_NOISE, learning_rate=SEARCH_RATE * settings.learning_rate))
        for phase in phases:
            learner = PolicyLearner(net, phase, self.starts, self.scale.worst, self.objective.limits)
            for step in range(updates):
                if step == 0 or (goals is not None and step % GOAL_UPDATES == 0):
                    policy = self.policy(net, dynamics := self._for_goals(generator))
                learner.update(policy, dynamics, step, updates, generator)
                advance(1)
        return net if all(weights.isfinite().all() for weights in net.parameters()) else start

    def _for_goals(self, generator: torch.Generator) -> TaskDynamics:
        """The task side by side with itself, once for each of some goals."""
        if self.goals is None:
            return self.dynamics
        dynamics = self.model.dynamics([self.estimate] * GOALS, self.objective.reward, is_sure=True)
        return dynamics.facing(Outlook(draw(self.goals, (1, GOALS), generator)))


def logged_sample(logs: Logs) -> Transitions:
    return logs.data.rows(spread_through(logs.data.size, SAMPLE))


def first_states(rows: Transitions) -> Tensor:
    is_first = (rows.terminated | rows.truncated).roll(1)
    is_first[:1] = True
    return rows.obs[is_first]


def starts_among(firsts: list[Tensor], anywhere: list[Tensor]) -> Tensor:
    """A fifth are where episodes begin. Each source counts alike, however many states it has."""
    shares = [(x, SAMPLE // 4) for x in firsts] + [(x, SAMPLE) for x in anywhere]
    return torch.cat([x[torch.linspace(0, len(x) - 1, count).round().long()] for x, count in shares if len(x)])
