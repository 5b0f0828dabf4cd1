"""Offline Dyna: train the task-conditioned actor-critic on logged and imagined experience.

Experts' logs are best followed closely, and poor ones are best left behind. So the policy climbs a ladder: it starts
by cloning the best episodes, and each further rung holds it less tightly and gives it more imagined experience. It
stays on the last rung that earned more in the model than the one before.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from math import ceil

import torch
from torch import Tensor, nn

from ..adapt.dynamics import TaskDynamics
from ..adapt.evidence import STEPS, is_clear, model_returns
from ..config import PolicySettings
from ..data.logs import Logs
from ..model.task_space import TaskSpace
from ..model.world import WorldModel
from ..planners.actor_critic import ActorCritic
from ..planners.dyna import learn_from
from ..planners.policy import Policy
from ..planners.sac import BRAC, SAC, Batch
from ..seeds import torch_rng
from .experience import Experience
from .rounds import Journal, round_size, train_in_rounds

IMAGINED_TASKS = 48  # in each round
REUSE = 2  # updates that see each row of a round's pool
WATCHES = 10
FIRST_BATCH, FIRST_RATE = 2, 3  # factors for the first rung: cloning is supervised, and bears long steps
JUDGED_TASKS, TRIALS = 32, 4  # half of the tasks are imagined; rollouts in each member


class Kept(nn.Module):
    """The best rung so far."""

    looseness: Tensor

    def __init__(self, net: ActorCritic) -> None:
        super().__init__()
        self.net = deepcopy(net)
        self.register_buffer("looseness", net.reward_scale.new_zeros(()))


@torch.no_grad()
def learn_policy(
    run: Journal, world: WorldModel, space: TaskSpace, logs: Logs, watch: Callable[[ActorCritic], float] | None
) -> tuple[ActorCritic, float]:
    """Also its rung, from 0 to 1. `watch` gives a return for the learning curve. Nothing is chosen by it."""
    settings, domain, device = run.config.policy, world.domain, space.centre.device
    if not domain.has_rewards:  # there is nothing but to clone, as a start for the user's own reward
        learner_settings = replace(settings.learner, cloning=settings.first_cloning)
        only_logs = replace(settings, rungs=1, best_share=1.0, rollout_share=0.0, imagined_share=0.0)
        settings = replace(only_logs, updates=ceil(settings.updates / 8), learner=learner_settings)
    net = domain.new_policy(space.size, settings.learner.width, torch_rng(run.config.seed, "policy weights"))
    learner = new_learner(net.to(device), settings, torch_rng(run.config.seed, "regulariser weights"))
    experience, ends = Experience(world, space, logs.to(device), settings.best_share), _rung_ends(settings)
    if len(ends) > 1:
        learner.kept = kept = Kept(net)  # so that it is in the checkpoints

    def train(steps: range, generator: torch.Generator) -> dict[str, float]:
        rung = sum(end <= steps.start for end in ends)
        first, looseness = [0, *ends][rung], rung / max(1, len(ends) - 1)
        now = _at(settings, looseness)
        learner.settings, pool = now.learner, _pool(experience, net, now, len(steps), generator)
        metrics = {"critic_loss": learn_from(learner, Batch.join(pool), steps, ends[rung], generator, first)}
        metrics["value"] = Policy([net], pool[0].task[:1024]).value(pool[0].obs[:1024, None]).mean().item()
        if len(ends) > 1 and steps.stop == ends[rung]:
            metrics["kept"] = float(not rung or _earns_more(net, kept.net, experience, settings, generator))
            if metrics["kept"]:
                kept.net.load_state_dict(net.state_dict())
                kept.looseness.fill_(looseness)
        is_due = steps.stop * WATCHES // settings.updates > steps.start * WATCHES // settings.updates
        return metrics | ({"training_return": watch(net)} if watch and is_due else {})

    def end(entry: Mapping[str, float]) -> int:
        return settings.updates if entry.get("kept", 1) else int(entry["step"])

    train_in_rounds(run, "policy", settings.updates, learner, train, end=end)
    return (kept.net, kept.looseness.item()) if len(ends) > 1 else (net, 0.0)


def new_learner(net: ActorCritic, settings: PolicySettings, generator: torch.Generator) -> SAC:
    if settings.regulariser == "brac":
        return BRAC(net, settings.learner, settings.kl_weight, generator)
    return SAC(net, settings.learner)


def _rung_ends(settings: PolicySettings) -> list[int]:
    """In whole rounds. The first rung has half of the updates."""
    size, updates, further = round_size(settings.updates), settings.updates, settings.rungs - 1
    shares = [(1 + rung / further) / 2 for rung in range(further)]
    return sorted({updates, *(min(updates, size * ceil(share * updates / size)) for share in shares)})


def _at(settings: PolicySettings, looseness: float) -> PolicySettings:
    if settings.rungs == 1:
        return settings
    learner = replace(settings.learner, cloning=settings.cloning_at(looseness))
    if not looseness:
        learner = replace(learner, batch=FIRST_BATCH * learner.batch, learning_rate=FIRST_RATE * learner.learning_rate)
    rolled, imagined = looseness * settings.rollout_share, looseness * settings.imagined_share
    return replace(settings, learner=learner, rollout_share=rolled, imagined_share=imagined)


def _pool(
    experience: Experience, net: ActorCritic, settings: PolicySettings, updates: int, generator: torch.Generator
) -> list[Batch]:
    """The logged rows come first."""
    size = updates * settings.learner.batch // REUSE
    rolled = round(size * settings.rollout_share)
    moved = round((size - rolled) * settings.imagined_share)
    pool = [experience.logged(max(2, size - rolled - moved), generator)]
    if moved:
        near = torch.randint(
            len(experience.space.anchors), (IMAGINED_TASKS,), generator=generator, device=generator.device
        )
        tasks = experience.space.imagine(near, settings.z_noise, settings.extrapolation, generator)
        pool.append(experience.relabelled(tasks, moved, generator))
    if rolled:
        pool.append(experience.rollouts(net, Batch.join(pool), rolled, settings.horizon, settings.penalty, generator))
    return pool


def _earns_more(
    new: ActorCritic, old: ActorCritic, experience: Experience, settings: PolicySettings, generator: torch.Generator
) -> bool:
    """From the logs' first states, in training tasks and in imagined ones. It must not lose in the training tasks."""
    world, space, (firsts, lengths) = experience.world, experience.space, experience.logs.episodes
    near = torch.randint(len(space.anchors), (JUDGED_TASKS // 2,), generator=generator, device=generator.device)
    imagined = space.imagine(near, settings.z_noise, settings.extrapolation / 2, generator)
    tasks, shape = torch.cat([space.anchors[near], imagined]), (TRIALS * world.members, JUDGED_TASKS, 1)
    starts = experience.logs.data.obs[
        firsts[torch.randint(len(firsts), shape, generator=generator, device=near.device)]
    ]
    dynamics, steps = TaskDynamics(world, space.z(tasks)), min(STEPS, int(lengths.max()))
    ours, theirs = (
        model_returns(dynamics, Policy([net], tasks).action, starts, steps, generator) for net in (new, old)
    )
    return is_clear(ours - theirs, world.members) and not is_clear((theirs - ours)[:, : len(near)], world.members)
