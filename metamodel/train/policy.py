"""Offline Dyna: train the task-conditioned actor-critic on logged and imagined experience."""

from collections.abc import Callable

import torch

from ..adapt.practice import Experience, new_learner
from ..data.logs import Logs
from ..model.task_space import TaskSpace
from ..model.world import WorldModel
from ..planners.dyna import learn_from
from ..planners.policy import ActorCritic
from ..planners.sac import Batch
from ..seeds import torch_rng
from .rounds import Journal, train_in_rounds

IMAGINED_TASKS = 48  # in each round
REUSE = 2  # updates that see each row of a round's pool
WATCHES = 10


@torch.no_grad()
def learn_policy(
    run: Journal, world: WorldModel, space: TaskSpace, logs: Logs, watch: Callable[[ActorCritic], float] | None
) -> ActorCritic:
    """`watch` gives a return for the learning curve. Nothing is chosen by it."""
    settings, domain, device = run.config.policy, world.domain, space.centre.device
    net = domain.new_policy(space.size, settings.learner.width, torch_rng(run.config.seed, "policy weights"))
    learner = new_learner(net.to(device), settings, torch_rng(run.config.seed, "regulariser weights"))
    experience = Experience(world, space, logs.to(device), settings.best_share)

    def train(steps: range, generator: torch.Generator) -> dict[str, float]:
        size = len(steps) * settings.learner.batch // REUSE
        rolled = round(size * settings.rollout_share)
        moved = round((size - rolled) * settings.imagined_share)
        pool = [experience.logged(max(2, size - rolled - moved), generator)]
        if moved:
            near = torch.randint(logs.task_count, (IMAGINED_TASKS,), generator=generator, device=device)
            tasks = space.imagine(near, settings.z_noise, settings.extrapolation, generator)
            pool.append(experience.relabelled(tasks, moved, generator))
        if rolled:
            starts = Batch.join(pool)
            pool.append(experience.rollouts(net, starts, rolled, settings.horizon, settings.penalty, generator))
        metrics = {"critic_loss": learn_from(learner, Batch.join(pool), steps, settings.updates, generator)}
        metrics["value"] = net.value(pool[0].obs[:1024], pool[0].task[:1024]).mean().item()
        is_due = steps.stop * WATCHES // settings.updates > steps.start * WATCHES // settings.updates
        return metrics | ({"training_return": watch(net)} if watch and is_due else {})

    train_in_rounds(run, "policy", settings.updates, learner, train)
    return net
