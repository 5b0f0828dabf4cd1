"""Agents that are given a context and do not observe, in several tasks side by side."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapt.agent import AdaptiveAgent
from ..adapt.imagination import ImaginedTask
from ..adapt.recent import remembering
from ..adapt.trained import TrainedModel
from ..config import Planner
from ..data.logs import Transitions
from ..model.reward import Objective
from ..model.task import TaskEstimate
from ..planners.actor_critic import ActorCritic
from ..planners.policy import Agent
from ..seeds import seed_for, torch_rng


class Ready(NamedTuple):
    """What acts in one task."""

    model: TrainedModel
    estimate: TaskEstimate
    net: ActorCritic

    @staticmethod
    def offline(model: TrainedModel, estimate: TaskEstimate) -> "Ready":
        return Ready(model, estimate, model.offline_policy(estimate))


def prepared(model: TrainedModel, estimate: TaskEstimate, context: Transitions, seed: int) -> Ready:
    """What `model.agent` has before its first step."""
    agent = AdaptiveAgent(model, estimate, context, "policy", seed, quiet=True).prepared()
    return Ready(agent.model, agent.tracker.estimate, agent.net)


def promised_return(ready: Ready, context: Transitions, steps: int, seed: int) -> float:
    """What its model expects its policy to earn in an episode of so many steps."""
    task = ImaginedTask(ready.model, ready.estimate, context, Objective())
    return steps * task.promise(ready.net, steps, torch_rng(seed, device=ready.model.device))


def side_by_side(model: TrainedModel, planner: Planner, tasks: Sequence[Ready], seed: int) -> Agent:
    """Tasks that share an ensemble and a policy are planned for in one batch."""
    groups: dict[tuple[TrainedModel, ActorCritic], list[int]] = {}
    for place, ready in enumerate(tasks):
        groups.setdefault((ready.model, ready.net), []).append(place)
    agents = []
    for (own, net), places in groups.items():
        estimates = [tasks[place].estimate for place in places]
        policy = own.wired(estimates, net)
        agents.append(own.planner(planner, own.dynamics(estimates), policy, seed_for(seed, planner, places[0])))
    return for_simulators(model, _Groups(agents, list(groups.values())))


def for_simulators(model: TrainedModel, agent: Agent) -> Agent:
    domain = model.world.domain
    return domain.limit(remembering(agent, domain.layout, domain.action_low, domain.action_high))


class _Groups(Agent):
    def __init__(self, agents: Sequence[Agent], places: Sequence[list[int]]) -> None:
        self.agents, self.places, self.device = agents, places, agents[0].device
        self.order = torch.tensor([place for some in places for place in some]).argsort()

    def reset(self) -> None:
        for agent in self.agents:
            agent.reset()

    def decide(self, obs: Tensor) -> Tensor:
        actions = [agent.decide(obs[places]) for agent, places in zip(self.agents, self.places, strict=True)]
        return torch.cat(actions)[self.order]
