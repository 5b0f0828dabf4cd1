"""Agents that are given a context and do not observe, in several tasks side by side."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..adapt.agent import AdaptiveAgent
from ..adapt.imagination import first_states, ground_of, promise
from ..adapt.knowledge import Controller, Knowledge
from ..adapt.recent import remembering
from ..adapt.trained import TrainedModel
from ..adapt.work import finish
from ..config import Planner
from ..data.logs import Transitions
from ..model.estimate import TaskEstimate
from ..planners.policy import Agent
from ..seeds import seed_for, torch_rng


def prepared(model: TrainedModel, estimate: TaskEstimate, context: Transitions, seed: int) -> Knowledge:
    """What `model.agent` knows before its first step."""
    return AdaptiveAgent(Knowledge.of(model, estimate), context, "policy", seed, quiet=True).prepared().knowledge


def promised_return(known: Knowledge, context: Transitions, steps: int, seed: int) -> float:
    """What its model expects its policy to earn in an episode of so many steps."""
    model, estimates = known.model, [known.estimate._replace(residual=None)]
    dynamics, policy = model.dynamics(estimates), model.wired(estimates, *known.controller)
    ground = ground_of(dynamics, model.memory, context, torch_rng(seed, device=model.device))
    return finish(promise(policy, dynamics, ground, first_states(context), steps, seed)).mean().item()


def promises(model: TrainedModel, estimate: TaskEstimate, context: Transitions, steps: int, seed: int) -> list[float]:
    """Of the policy that has learned in the model, and of the clone."""
    known = Knowledge.of(model, estimate)
    rivals = (known._replace(controller=Controller(net)) for net in (model.policy, model.familiar_policy))
    return [promised_return(each, context, steps, seed) for each in rivals]


def side_by_side(model: TrainedModel, planner: Planner, tasks: Sequence[Knowledge], seed: int) -> Agent:
    """Tasks that share an ensemble and a policy are planned for in one batch."""
    groups: dict[tuple[TrainedModel, Controller], list[int]] = {}
    for place, known in enumerate(tasks):
        groups.setdefault((known.model, known.controller), []).append(place)
    agents = []
    for (own, controller), places in groups.items():
        estimates = [tasks[place].estimate for place in places]
        policy = own.wired(estimates, *controller)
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
