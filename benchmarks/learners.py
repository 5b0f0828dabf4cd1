"""Our policy learner beside SAC, from the same policy in the same fine-tuned model, second for second."""

from collections import defaultdict
from copy import deepcopy
from time import process_time

import torch

from metamodel.adapt.imagination import ground_of
from metamodel.adapt.tuning import fine_tuned
from metamodel.collect.dataset import Dataset
from metamodel.collect.simulators import Simulators, returns
from metamodel.eval.protocol import conditions_of, hardest, trials
from metamodel.eval.trials import play
from metamodel.meta_model import MetaModel
from metamodel.model.dynamics import TaskDynamics
from metamodel.planners.dynamics import sampled_path
from metamodel.planners.learner import EXTRA_NOISE, PolicyLearner
from metamodel.planners.policy import Policy
from metamodel.planners.sac import SAC, Batch
from metamodel.planners.settings import LearnerSettings
from metamodel.planners.support import Ground, draw
from metamodel.seeds import torch_rng

from .timing import Figures, Mean

TASKS, EPISODES = 3, 4
ROWS, SPAN, UPDATES, KEPT = 128, 3, 6, 300  # SAC: rollouts a member, steps a row, updates for those, and spans kept


@torch.no_grad()
def learning(model: MetaModel, dataset: Dataset) -> Figures:
    """The policy's real return after one round of each learner, on one thread, in up to 3 tasks out of range"""
    torch.set_num_threads(1)
    trial = trials(dataset, hardest(conditions_of(dataset)), model.config.seed)[0].part(0, TASKS)
    updates, found = model.config.adapt.dyna_updates, defaultdict(list)
    for task, context in zip(trial.tasks, trial.contexts(Simulators(trial.family, trial.tasks)), strict=True):
        estimate, generator = model.infer(context)._replace(residual=None), torch_rng(0)
        ground = ground_of(model.dynamics([estimate]), model.memory, context, generator)
        world = fine_tuned(
            model, estimate, context, ground.support.known(context.obs), updates, generator, lambda: None
        )
        dynamics = TaskDynamics(world, model.space.z(estimate.task[None]), [estimate])
        nets = {name: deepcopy(model.policy) for name in ("before", "ours", "SAC")}
        start, learner = process_time(), PolicyLearner(nets["ours"], model.config.imagination)
        learner.improve(model.wired([estimate], nets["ours"]), dynamics, ground, updates, generator)
        found["seconds"].append(process_time() - start)
        _sac(
            model.wired([estimate], nets["SAC"]),
            dynamics,
            ground,
            model.config.imagination.discount,
            found["seconds"][-1],
        )
        for name, net in nets.items():
            simulators = Simulators(trial.family, task[None].repeat(EPISODES, 0))
            played = play(model.wired([estimate] * EPISODES, net), simulators, range(EPISODES))
            found[name].append(returns(played).mean().item())
    return {name: Mean.of(values) for name, values in found.items()}


def _sac(policy: Policy, dynamics: TaskDynamics, ground: Ground, discount: float, seconds: float) -> None:
    """On multi-step rows, with the same noise and the same poor value outside the support."""
    net, generator, shape = policy.net, torch_rng(1), (dynamics.members, 1, ROWS)
    net.log_temperature.fill_(-3)
    learner = SAC(net, LearnerSettings(batch=256, discount=discount, entropy=-0.7))
    obs, end, pool, actions, step = draw(ground.starts, shape, generator), process_time() + seconds, [], [], 0

    def act(_: int, obs: torch.Tensor) -> torch.Tensor:
        mean, log_std = net.gaussian(policy.inputs(obs))
        actions.append((mean + log_std.exp() * torch.randn(mean.shape, generator=generator)).tanh())
        return policy.command(actions[-1])

    while (left := (end - process_time()) / seconds) > 0:
        actions.clear()
        path = sampled_path(dynamics, obs, act, SPAN, generator, 1 + EXTRA_NOISE)
        reward, going_on = torch.zeros(shape), torch.ones(shape)
        for known, earned, ended in zip(ground.support.known(path.next_obs), *path[1:], strict=True):
            reward += going_on * (known * earned + (1 - known) * ground.worst_reward / (1 - discount))
            going_on = going_on * known * discount * ~ended
        seen, reached = (x if policy.obs_maps is None else x @ policy.obs_maps for x in (obs, path.next_obs[-1]))
        told, action = policy.tasks.expand(*shape, -1), net.action_scaler.restore(actions[0])
        rows = seen, told, action, reward, reached, going_on / discount, 0 * reward
        pool = [*pool[-KEPT:], Batch(*(column.flatten(0, 2) for column in rows))]
        stays = torch.rand(shape, generator=generator) < going_on
        obs = path.next_obs[-1].where(stays[..., None], draw(ground.starts, shape, generator))
        for spans in torch.randint(len(pool), (UPDATES, 4), generator=generator).tolist():
            some = Batch.join([pool[span] for span in spans])
            learner.update(
                some.rows(torch.randint(len(some.obs), (256,), generator=generator)),
                step,
                generator,
                min(1, 3 * left + 0.1),
            )
            step += 1
