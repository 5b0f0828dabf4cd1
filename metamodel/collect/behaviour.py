"""Episodes by a behaviour policy's checkpoints: logs, the contexts of each test condition, and the oracle's returns."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.logs import Transitions
from ..planners.actor_critic import ActorCritic
from ..seeds import numpy_rng, seed_for, torch_rng
from ..storage import Tensors, section
from .sac import SacJob
from .simulators import Act, Simulators, random_actions, returns

SCORED_EPISODES = 3


def checkpoints(job: SacJob, state: Tensors) -> list[ActorCritic]:
    nets = [job.new_policy() for _ in {name.split(".")[0] for name in section("checkpoint", state)}]
    for stage, net in enumerate(nets):
        net.load_state_dict(net.state_dict() | section(f"checkpoint.{stage}", state))  # shipped ones lack critics
    return nets


def roll_out(job: SacJob, state: Tensors, envs: range, stage: int) -> Transitions:
    """[envs, time]: what one checkpoint logs in some of the job's simulators."""
    tasks, purpose = job.env_tasks[envs], (job.settings.seed, "logs", envs, stage)
    act = behave(checkpoints(job, state), torch.full((len(tasks),), stage), job.features[tasks], torch_rng(*purpose))
    return Simulators(job.family, job.tasks[tasks]).run(act, job.stage_length, numpy_rng(*purpose))


def behave(nets: Sequence[ActorCritic], chosen: Tensor, features: Tensor, noise: torch.Generator | None = None) -> Act:
    """Simulator `i` follows `nets[chosen[i]]` as if it were in the task `features[i]`, exploring if given `noise`."""
    groups = [(nets[index], (chosen == index).nonzero()[:, 0]) for index in chosen.unique().tolist()]
    shape = len(chosen), len(nets[0].action_scaler.mean)

    def act(obs: Tensor) -> Tensor:
        action = torch.randn(shape, generator=noise) if noise else torch.zeros(shape)
        for net, envs in groups:
            action[envs] = net.act(obs[envs], features[envs], action[envs])
        return action

    return act


def reference_returns(job: SacJob, state: Tensors) -> Tensors:
    """Each task's return under random actions, and under its best checkpoint without exploration noise.

    That checkpoint is picked on one episode and scored on others, so that luck does not count.
    """
    simulators, nets, envs = Simulators(job.family, job.tasks), checkpoints(job, state), range(len(job.tasks))

    def play(act: Act, episode: object) -> Tensor:
        return returns(simulators.episodes(act, [seed_for(job.settings.seed, job.name, episode, i) for i in envs]))

    best = torch.zeros(len(envs), dtype=torch.long)
    if len(nets) > 1:
        best = torch.stack([play(behave([net], best, job.features), "pick") for net in nets]).argmax(0)
    actors = {
        "oracle": behave(nets, best, job.features),
        "random": random_actions(job.family, torch_rng(job.settings.seed, job.name, "random")),
    }
    return {
        name: torch.stack([play(act, episode) for episode in range(SCORED_EPISODES)]).mean(0)
        for name, act in actors.items()
    }
