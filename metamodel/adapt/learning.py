"""The slow loop. One round: judge the last episode by its real return, estimate the task, fine-tune the ensemble, and
improve the policy in it. It changes nothing that it is given."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.logs import Transitions
from ..model.dynamics import Reward, TaskDynamics
from ..planners.actor_critic import ActorCritic
from ..planners.learner import PolicyLearner
from ..planners.support import Ground
from ..progress import Progress
from ..seeds import torch_rng
from .imagination import first_states, ground_of, is_clear, promise
from .judging import judged
from .knowledge import Controller, Knowledge
from .tuning import fine_tuned
from .work import finish

TUNING_COST = 0.2  # of an update of the policy, for the time that is left
# A policy first looks for a reward that is new to it with this noise on its actions, and this factor on its rate.
SEARCHING_NOISE, SEARCHING_RATE = 0.8, 4


@torch.no_grad()
def learned(
    known: Knowledge,
    experience: Transitions,
    played: int,
    reward: Reward | None,
    updates: int,
    seed: int,
    progress: Progress,
    trains_policy: bool = True,
) -> Knowledge:
    """The last `played` rows of `experience` are an episode by `known.controller`."""
    model, settings = known.model, known.model.config.adapt
    estimate = finish(model.estimator.update(experience, known.estimate))
    if not updates:
        return known.revised(estimate)
    generator = torch_rng(seed, "learning", known.rounds, device=model.device)
    dynamics = model.dynamics([estimate], reward)
    ground = ground_of(dynamics, model.memory, experience, generator)
    verdict = judged(known, dynamics, ground, experience, played)

    is_new_reward = reward is not None and model.is_offline(known.candidate)
    tuning = round(settings.tuning * updates) if experience.size else 0
    total = updates * (2 if is_new_reward else 1) if trains_policy else 0
    with progress.stage("learning", round(TUNING_COST * tuning) + total) as advance:
        if tuning:
            weights = ground.support.known(experience.obs)
            world = fine_tuned(model, estimate, experience, weights, tuning, generator, lambda: advance(TUNING_COST))
            model = replace(model, world=world)
            estimate = finish(model.estimator.with_residual(estimate, experience))
        rival = verdict.best.controller.net if verdict.best and known.rounds else model.offline_policy(estimate)
        controller = known.controller._replace(boldness=verdict.boldness)
        known = Knowledge(model, estimate, controller, known.candidate, verdict.best, known.rounds + 1)
        known = known._replace(wariness=verdict.wariness)
        if not trains_policy:
            return known

        dynamics = model.dynamics([estimate._replace(residual=None)], reward)
        ground = ground_of(dynamics, model.memory, experience, generator)._replace(wariness=verdict.wariness)
        firsts = first_states(experience if experience.size else model.memory.data)
        imagined = _Imagined(known, dynamics, ground, firsts, verdict.steps, seed)
        start = imagined.better(known.candidate, rival)
        new = imagined.improved(start, is_new_reward, updates, generator, advance)
        candidate = new if is_new_reward else imagined.better(new, start)

    if verdict.best and verdict.goes_back:
        controller = verdict.best.controller
    elif reward is None and imagined.is_flattered(candidate, rival):
        controller = Controller(rival, verdict.boldness)
    else:
        controller = Controller(candidate, verdict.boldness)
    promised = imagined.promise(controller.net).mean().item()
    return known._replace(controller=controller, candidate=candidate, promised=promised)


@dataclass
class _Imagined:
    """The task in the fine-tuned model, with episodes of `steps` from `firsts`."""

    known: Knowledge
    dynamics: TaskDynamics
    ground: Ground
    firsts: Tensor
    steps: int
    seed: int

    def __post_init__(self) -> None:
        self.promises: dict[ActorCritic, Tensor] = {}

    def promise(self, net: ActorCritic) -> Tensor:
        if net not in self.promises:
            policy = self.known.model.wired([self.known.estimate], net, self.known.controller.boldness)
            self.promises[net] = finish(promise(policy, self.dynamics, self.ground, self.firsts, self.steps, self.seed))
        return self.promises[net]

    def better(self, preferred: ActorCritic, other: ActorCritic) -> ActorCritic:
        loses = other is not preferred and is_clear(self.promise(other) - self.promise(preferred))
        return other if loses else preferred

    def is_flattered(self, net: ActorCritic, rival: ActorCritic) -> bool:
        """Whether it leads the clone by no more than the model is known to overrate such a policy."""
        model, worst = self.known.model, self.steps * self.ground.worst_reward
        if rival is not model.familiar_policy or model.flattery == 1:
            return False
        return bool(self.promise(net).mean() - worst < model.flattery * (self.promise(rival).mean() - worst))

    def improved(
        self, start: ActorCritic, is_new_reward: bool, updates: int, generator: torch.Generator, advance: Callable
    ) -> ActorCritic:
        """For a new reward the critic starts anew, and the actor keeps its skills, such as balance."""
        net, model, settings = deepcopy(start), self.known.model, self.known.model.config.imagination
        policy = model.wired([self.known.estimate], net, self.known.controller.boldness)
        if is_new_reward:
            net.expect(self.ground.rewards, settings.discount)
        searching = replace(settings, noise=SEARCHING_NOISE, learning_rate=SEARCHING_RATE * settings.learning_rate)
        for each in (searching, settings) if is_new_reward else (settings,):
            PolicyLearner(net, each).improve(policy, self.dynamics, self.ground, updates, generator, advance)
        return net if net.actor.flat.isfinite().all() and net.critics.flat.isfinite().all() else start
