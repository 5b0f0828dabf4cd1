"""Online SAC on a set of tasks at once, conditioned on their true parameters.

Training runs in stages. A stage is a pure function of the state before it, so it can run on any worker,
be retried, and be saved; the policy after each stage is a behaviour checkpoint.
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
from ..planners.policy import ActorCritic
from ..planners.sac import SAC
from ..seeds import numpy_rng, torch_rng
from ..storage import Tensors, nested, section
from .replay import Replay
from .simulators import Simulators, action_bounds, random_actions, stack_steps

MIN_ENVS = 20  # a few tasks each get several simulators, to keep the policy's batches worthwhile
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

    @property
    def env_tasks(self) -> np.ndarray:
        """The task of each simulator."""
        return np.arange(len(self.tasks)).repeat(ceil(MIN_ENVS / len(self.tasks)))

    @property
    def stage_length(self) -> int:
        """Steps of each simulator in a stage: whole episodes, where none ends early."""
        episode = self.family.episode_steps
        return episode * max(1, round(self.steps / (self.stages * len(self.env_tasks) * episode)))

    def entropy(self, stage: int) -> float:
        """An oracle starts from a trained policy, so it starts half way down."""
        done = min(1, stage / max(1, 0.7 * self.stages))
        done = done if self.name == "train" else (1 + done) / 2
        return self.settings.start_entropy + done * (self.settings.learner.entropy - self.settings.start_entropy)

    def new_policy(self) -> ActorCritic:
        generator = torch_rng(self.settings.seed, "behaviour weights")
        return new_behaviour_policy(self.family, self.features.shape[1], self.settings.learner.width, generator)


def new_behaviour_policy(family: Family, features: int, width: int, generator: torch.Generator) -> ActorCritic:
    obs, action = family.spaces
    net = ActorCritic(obs.shape[0], features, action.shape[0], width, generator)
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
        step = simulators.step(action)
        simulators.restart((step.terminated | step.truncated).numpy(), seeds)
        return step

    def explore() -> Tensor:
        noise = torch.randn(len(envs), len(net.action_scaler.mean), generator=generator)
        action = net.act(torch.from_numpy(simulators.obs), features, noise)
        if not np.isfinite(action.numpy()).all():  # or the environment would be blamed
            raise MetamodelError(DIVERGED)
        return action

    if stage:
        known = Transitions(**section("replay", state))
    else:
        warm_up, uniform = min(job.family.episode_steps, length // 2), random_actions(job.family, generator)
        known = stack_steps([advance(explore() if state else uniform(features)) for _ in range(warm_up)])
        if not state:
            fit_obs_scaler(net, known.obs.flatten(0, 1))
    replay = Replay(job.family, len(envs), (stage + 1) * length)
    replay.set_tasks(features)
    replay.add(known)

    total = job.stages * length
    while replay.added < replay.capacity:
        replay.add(advance(explore()).rows((slice(None), None)))
        due = [(replay.added - lag) * len(envs) // settings.steps_per_update for lag in (0, 1)]
        for _ in range(due[0] - due[1]):
            batch = replay.sample(settings.learner.batch, settings.lookahead, settings.learner.discount, generator)
            learner.update(batch, updates, generator, lr_factor=min(1, 0.1 + 3 * (1 - replay.added / total)))
            updates += 1
    if not net.actor.flat.isfinite().all():
        raise MetamodelError(DIVERGED)
    replay.data.truncated[:, -1] = ~replay.data.terminated[:, -1]

    return {
        **nested("checkpoint", section("checkpoint", state)),
        **nested(f"checkpoint.{stage}", {name: tensor.clone() for name, tensor in net.state_dict().items()}),
        **nested("learner", learner.state_dict()),
        **nested("replay", replay.data._asdict()),
        "updates": torch.tensor(updates),
    }
