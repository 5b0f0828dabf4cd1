"""Online SAC on a set of tasks at once, conditioned on their true parameters.

Training runs in stages. A stage is a pure function of the state before it, so it can run on any worker,
be retried, and be saved; the policy after each stage is a behaviour checkpoint.
If the returns level off, training ends early, and the checkpoints are spread evenly over the part that was run.
"""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import torch
from torch import Tensor

from ..config import CollectSettings
from ..data.logs import Transitions
from ..envs import Family
from ..errors import MetamodelError
from ..levelling import Budget
from ..planners.actor_critic import ActorCritic
from ..planners.sac import SAC
from ..seeds import numpy_rng, torch_rng
from ..storage import Tensors, nested, section
from .replay import Replay
from .simulators import Simulators, action_bounds, behaviour_layout, random_actions

MIN_ENVS = 20  # a few tasks each get several simulators, to keep the policy's batches worthwhile
ROUNDS_A_STAGE = 15
BUDGET_SHARE = "budget_share"  # in the last state of a job that levelled off: how much of its steps it took
DIVERGED = "the behaviour policy diverged; lower collect.learner.learning_rate"


@dataclass(frozen=True)
class SacJob:
    name: str
    family: Family
    tasks: np.ndarray  # [tasks, numbers]
    features: Tensor  # [tasks, features]: what the policy is told of each task
    settings: CollectSettings
    steps: int
    stages: int
    level_off: bool = False

    @property
    def env_tasks(self) -> np.ndarray:
        """The task of each simulator."""
        return np.arange(len(self.tasks)).repeat(ceil(MIN_ENVS / len(self.tasks)))

    @property
    def stage_length(self) -> int:
        """Steps of each simulator in a stage: whole episodes, where none ends early."""
        episode = self.family.episode_steps
        return episode * max(1, round(self.steps / (self.stages * len(self.env_tasks) * episode)))

    @property
    def round_length(self) -> int:
        """Steps of each simulator between two looks at the returns: whole episodes, too."""
        episode = self.family.episode_steps
        return episode * ceil(self.stage_length / episode / ROUNDS_A_STAGE)

    def entropy(self, stage: int) -> float:
        """An oracle starts from a trained policy, so it starts half way down."""
        done = min(1, stage / max(1, 0.7 * self.stages))
        done = done if self.name == "train" else (1 + done) / 2
        return self.settings.start_entropy + done * (self.settings.learner.entropy - self.settings.start_entropy)

    def new_policy(self) -> ActorCritic:
        generator = torch_rng(self.settings.seed, "behaviour weights")
        return new_behaviour_policy(self.family, self.features.shape[1], self.settings.learner.width, generator)


def new_behaviour_policy(family: Family, features: int, width: int, generator: torch.Generator) -> ActorCritic:
    layout = behaviour_layout(family)
    net = ActorCritic(layout.size, features, layout.action, width, generator)
    net.action_scaler.span(*action_bounds(family))
    return net


def fit_obs_scaler(net: ActorCritic, obs: Tensor) -> None:
    net.obs_scaler.fit(obs)
    # Columns that hardly move as yet would swamp the rest once a policy does move them.
    net.obs_scaler.std.clamp_(min=0.05 * net.obs_scaler.std.quantile(0.9).item())


@torch.no_grad()
def train_stage(job: SacJob, stage: int, state: Tensors) -> Tensors:
    """`state` is empty, or holds a `learner` to start from, or is the previous stage's result."""
    settings, envs, length = job.settings, job.env_tasks, job.stage_length
    generator, seeds = torch_rng(settings.seed, job.name, stage), numpy_rng(settings.seed, job.name, stage)
    learner = SAC(job.new_policy(), replace(settings.learner, entropy=job.entropy(stage)))
    if state:
        learner.load_state_dict(section("learner", state))
    net, features, updates = learner.net, job.features[envs], int(state.get("updates", 0))
    simulators = Simulators(job.family, job.tasks[envs])
    simulators.restart([True] * len(envs), seeds)

    def advance(action: Tensor) -> Transitions:
        states = simulators.states
        step = simulators.step(action)._replace(obs=states, next_obs=simulators.states.clone())
        simulators.restart((step.terminated | step.truncated).numpy(), seeds)
        return step

    def explore() -> Tensor:
        noise = torch.randn(len(envs), len(net.action_scaler.mean), generator=generator)
        action = net.act(simulators.states, features, noise)
        if not np.isfinite(action.numpy()).all():  # or the environment would be blamed
            raise MetamodelError(DIVERGED)
        return action

    if stage:
        known = Transitions(**section("replay", state))
    else:
        warm_up, uniform = min(job.family.episode_steps, length // 2), random_actions(job.family, generator)
        known = Transitions.stack([advance(explore() if state else uniform(features)) for _ in range(warm_up)])
        if not state:
            fit_obs_scaler(net, known.obs.flatten(0, 1))
    replay = Replay(job.family, len(envs), (stage + 1) * length)
    replay.set_tasks(features)
    replay.add(known)

    total, actors = job.stages * length, nested("round", section("round", state))
    budget = Budget(total, _mean_return(known, 0, job.family.episode_steps))

    def record(step: int) -> None:
        budget.record(step, _mean_return(replay.data, step - job.round_length, step), job.stages * job.round_length)
        if budget.levelled_at:
            learner.settings = settings.learner  # with the final entropy

    for step in range(job.round_length, replay.added + 1, job.round_length) if job.level_off else ():
        record(step)
    while replay.added < min(replay.capacity, budget.end):
        replay.add(advance(explore()).rows((slice(None), None)))
        due = [(replay.added - lag) * len(envs) // settings.steps_per_update for lag in (0, 1)]
        for _ in range(due[0] - due[1]):
            batch = replay.sample(settings.learner.batch, settings.lookahead, settings.learner.discount, generator)
            lr_factor = min(1, 0.1 + 3 * (1 - replay.added / total)) * budget.annealing(replay.added)
            learner.update(batch, updates, generator, lr_factor=lr_factor)
            updates += 1
        if job.level_off and replay.added % job.round_length == 0:
            record(replay.added)
            actors |= nested(f"round.{replay.added}", _actor(net))
    if not net.actor.flat.isfinite().all():
        raise MetamodelError(DIVERGED)
    logged = replay.data.rows((slice(None), slice(replay.added)))
    logged.truncated[:, -1] = ~logged.terminated[:, -1]

    result = nested("learner", learner.state_dict()) | nested("replay", logged._asdict())
    result["updates"] = torch.tensor(updates)
    if replay.added == budget.end < total:
        for index in range(job.stages):
            result |= nested(f"checkpoint.{index}", section(f"round.{(index + 1) * budget.end // job.stages}", actors))
        return result | {BUDGET_SHARE: torch.tensor(budget.end / total)}
    result |= nested("checkpoint", section("checkpoint", state))
    result |= nested(f"checkpoint.{stage}", {name: tensor.clone() for name, tensor in net.state_dict().items()})
    return result | (actors if replay.added < total else {})


def _mean_return(steps: Transitions, start: int, stop: int) -> float:
    """For an episode, between those times of [envs, time]."""
    steps = steps.rows((slice(None), slice(start, stop)))
    return steps.reward.sum().item() / max(len(steps.reward), int((steps.terminated | steps.truncated).sum()))


def _actor(net: ActorCritic) -> Tensors:
    return {name: tensor.clone() for name, tensor in net.state_dict().items() if not name.startswith("critic")}
