"""Episodes by a behaviour policy's checkpoints: logs, the contexts of each test condition, and the oracle's returns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.logs import Transitions
from ..planners.actor_critic import ActorCritic
from ..seeds import numpy_rng, seed_for, torch_rng
from ..storage import Tensors, section
from .checked_agent import users_action, users_call
from .sac import SacJob
from .simulators import Act, Simulators, action_bounds, random_actions, returns

SCORED_EPISODES = 3
EXPERT_NOISE = (0.1, 1.0)  # at the last checkpoint and at the first, in half ranges of the action


class NoisyExpert(NamedTuple):
    """A checkpoint of a family's own expert."""

    noise: float


Checkpoint = ActorCritic | NoisyExpert


class Told(NamedTuple):
    """Tasks as a behaviour policy is told them: an expert gets their parameters, and a network their features."""

    tasks: np.ndarray  # [tasks, numbers]
    features: Tensor  # [tasks, features]

    def rows(self, which: np.ndarray | slice) -> "Told":
        return Told(self.tasks[which], self.features[which])


def expert_checkpoints(count: int) -> Tensors:
    return {
        f"checkpoint.{stage}.noise": torch.tensor(x) for stage, x in enumerate(np.geomspace(*EXPERT_NOISE, count)[::-1])
    }


def checkpoints(job: SacJob, state: Tensors) -> list[Checkpoint]:
    def restored(own: Tensors) -> Checkpoint:
        if "noise" in own:
            return NoisyExpert(own["noise"].item())
        net = job.new_policy()
        net.load_state_dict(net.state_dict() | own)  # shipped ones lack critics
        return net

    count = len({name.split(".")[0] for name in section("checkpoint", state)})
    return [restored(section(f"checkpoint.{stage}", state)) for stage in range(count)]


def roll_out(job: SacJob, state: Tensors, envs: range, stage: int) -> Transitions:
    """[envs, time]: what one checkpoint logs in some of the job's simulators."""
    told, purpose = Told(job.tasks, job.features).rows(job.env_tasks[envs]), (job.settings.seed, "logs", envs, stage)
    simulators = Simulators(job.family, told.tasks)
    act = behave(simulators, checkpoints(job, state), torch.full((len(envs),), stage), told, torch_rng(*purpose))
    return simulators.run(act, job.stage_length, numpy_rng(*purpose))


def behave(
    simulators: Simulators,
    policies: Sequence[Checkpoint],
    chosen: Tensor,
    told: Told,
    noise: torch.Generator | None = None,
) -> Act:
    """Simulator `i` follows `policies[chosen[i]]` as if it were in task `i` of `told`, exploring if given `noise`."""
    groups = [(policies[index], (chosen == index).nonzero()[:, 0]) for index in chosen.unique().tolist()]
    family, (low, high) = simulators.family, action_bounds(simulators.family)
    who, experts = f"{type(family).__name__}.expert", dict[int, Callable]()

    def expert_action(env: int) -> Tensor:
        if not simulators.ages[env]:  # made anew for each episode, since it may keep a state
            experts[env] = users_call(who, family.expert, family.unpack(told.tasks[env]))
        return users_action(who, experts[env], simulators.obs[env], len(low)).clamp(low, high)

    def act(obs: Tensor) -> Tensor:
        shape = len(chosen), len(low)
        action = torch.randn(shape, generator=noise) if noise else torch.zeros(shape)
        for policy, envs in groups:
            if isinstance(policy, NoisyExpert):
                meant = torch.stack([*map(expert_action, envs.tolist())])
                action[envs] = meant + policy.noise * (high - low) / 2 * action[envs]
            else:
                action[envs] = policy.act(obs[envs], told.features[envs], action[envs])
        return action

    return act


def reference_returns(job: SacJob, state: Tensors) -> Tensors:
    """Each task's return under random actions, and under its best checkpoint without exploration noise.

    That checkpoint is picked on one episode and scored on others, so that luck does not count.
    """
    simulators, nets, envs = Simulators(job.family, job.tasks), checkpoints(job, state), range(len(job.tasks))

    def play(act: Act, episode: object) -> Tensor:
        return returns(simulators.episodes(act, [seed_for(job.settings.seed, job.name, episode, i) for i in envs]))

    best, told = torch.zeros(len(envs), dtype=torch.long), Told(job.tasks, job.features)
    if len(nets) > 1:
        best = torch.stack([play(behave(simulators, [net], best, told), "pick") for net in nets]).argmax(0)
    actors = {
        "oracle": behave(simulators, nets, best, told),
        "random": random_actions(job.family, torch_rng(job.settings.seed, job.name, "random")),
    }
    return {
        name: torch.stack([play(act, episode) for episode in range(SCORED_EPISODES)]).mean(0)
        for name, act in actors.items()
    }
