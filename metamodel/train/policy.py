"""The offline policy: it clones the logs' best episodes, and then learns in the model, over imagined tasks."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..adapt.choice import Rewards
from ..adapt.imagination import first_states, logged_sample, starts_among
from ..adapt.trained import usual_disagreement
from ..config import PolicySettings
from ..data.logs import Logs
from ..data.sampler import PolicySampler
from ..model.dynamics import TaskDynamics
from ..model.task import TaskEstimate, TaskSpace, wired
from ..model.world import WorldModel
from ..planners.actor_critic import ActorCritic
from ..planners.learner import WARM_UP, PolicyLearner
from ..planners.policy import Policy
from ..planners.sac import lr_factor
from ..seeds import torch_rng
from .rounds import Journal, train_in_rounds

CLONED_ROWS, CLONING_RATE = 256, 3  # a factor on the learning rate: cloning is supervised, and bears long steps
OFFLINE_RATE = 1.6  # the same in the model: many tasks at once take the policy further than one does
CLONING_NOISE = 0.1  # on what the clone is told, so that an estimate need not be exact
TASKS, ROUND = 21, 100  # side by side; and updates between checkpoints
NOMINAL_SHARE = 0.5  # of the faults are in the nominal task, and the rest in any
# In a faulty task, each motor's chance of being so. Another chance is that the motors are coupled.
DEAD, WEAK_OR_STRONG, REVERSED, COUPLED = 0.2, 0.2, 0.1, 0.2
GAINS, COUPLING = (0.2, 1.5), 0.25  # their range, and its standard deviation
WATCHED = 10  # training tasks

Watch = Callable[[Policy], float]


class Candidates(NamedTuple):
    clone: ActorCritic
    by_radius: dict[float, ActorCritic]
    """The policy that has learned in the model, as it was at the end of each radius of trust."""


@torch.no_grad()
def learn_policy(
    run: Journal, world: WorldModel, space: TaskSpace, logs: Logs, radii: Sequence[float], watch: Watch | None = None
) -> Candidates:
    """Under each of `radii` in turn. `watch` gives a return in the first training tasks, for the learning curve.
    Nothing is chosen by it."""
    domain, generator = world.domain, torch_rng(run.config.seed, "policy weights")
    net = domain.new_policy(space.size + domain.action_size, run.config.policy.learner.width, generator, critics=1)
    for part in (net.actor, net.critics):  # the logs say nothing of what to make of a motor's strength
        part.layers(part.flat)[0][0][:, domain.obs_size + space.size :][:, : domain.action_size] = 0
    net, logs = net.to(space.centre.device), logs.to(space.centre.device)
    _clone(run, net, world, space, logs)
    if domain.has_rewards and run.config.imagination.updates:  # or the clone is a start for the user's own reward
        return _imagine(run, net, world, space, logs, radii, watch)
    return Candidates(net, {radii[-1]: net})


def training_tasks(world: WorldModel, space: TaskSpace) -> list[TaskEstimate]:
    return [TaskEstimate.of(task, world.domain.action_size) for task in space.anchors]


def imagined_tasks(
    world: WorldModel, space: TaskSpace, settings: PolicySettings, count: int, generator: torch.Generator
) -> list[TaskEstimate]:
    """Training tasks; and tasks between and beyond them, of which some have faulty motors."""
    domain, device = world.domain, generator.device

    def chance(probability: float, *shape: int) -> Tensor:
        return torch.rand(count, *shape, generator=generator, device=device) < probability

    near = torch.randint(len(space.anchors), (count,), generator=generator, device=device)
    is_imagined = chance(settings.imagined_share, 1)
    is_faulty = is_imagined & chance(settings.fault_share * (not domain.layout.history), 1)
    tasks = space.imagine(near, settings.z_noise, settings.extrapolation, generator)
    tasks = tasks.where(is_imagined, space.anchors[near])
    if world.structure.reward == "shared":
        tasks = tasks.lerp(space.nominal, 0.9 * (is_faulty & chance(NOMINAL_SHARE, 1)))

    size = domain.action_size
    gains = torch.empty(count, size, device=device).uniform_(*GAINS, generator=generator)
    gains = gains.where(chance(WEAK_OR_STRONG, size), 1) * ~chance(DEAD, size) * (1 - 2 * chance(REVERSED, size))
    coupling = COUPLING * torch.randn(count, size, size, generator=generator, device=device) * chance(COUPLED, 1, 1)
    identity = torch.eye(size, device=device)
    motors = (gains.diag_embed() + coupling * (1 - identity)).where(is_faulty[..., None], identity)
    return [TaskEstimate(task, own, task) for task, own in zip(tasks, motors, strict=True)]


def _clone(run: Journal, net: ActorCritic, world: WorldModel, space: TaskSpace, logs: Logs) -> None:
    settings, told = run.config.policy, wired(net, world, space, training_tasks(world, space)).tasks[:, 0]
    best, adam = PolicySampler(logs, settings.best_share).best, torch.optim.Adam([net.actor.flat], fused=True)
    rate = CLONING_RATE * settings.learner.learning_rate

    @torch.enable_grad()
    def train(steps: range, generator: torch.Generator) -> dict[str, float]:
        net.actor.requires_grad_()
        for step in steps:
            tasks = torch.randint(logs.task_count, (CLONED_ROWS,), generator=generator, device=told.device)
            rows = logs.data.rows(best.draw(tasks, 1, 1, generator)[:, 0])
            noise = CLONING_NOISE * torch.randn(told[tasks].shape, generator=generator, device=told.device)
            mean = net.gaussian(net.state(rows.obs, told[tasks] + noise))[0]
            loss = (mean.tanh() - net.action_scaler(rows.action)).square().mean()
            adam.param_groups[0]["lr"] = rate * lr_factor(step, settings.updates)
            adam.zero_grad()
            loss.backward()
            adam.step()
        net.actor.requires_grad_(False).zero_grad()
        return {"cloning_loss": loss.item()}

    train_in_rounds(run, "policy", settings.updates, nn.ModuleDict({"net": net}), train, adam)


def _imagine(
    run: Journal,
    net: ActorCritic,
    world: WorldModel,
    space: TaskSpace,
    logs: Logs,
    radii: Sequence[float],
    watch: Watch | None,
) -> Candidates:
    config, logged = run.config, logged_sample(logs)
    settings = replace(config.imagination, learning_rate=OFFLINE_RATE * config.imagination.learning_rate)
    updates, usual = -(-settings.updates // len(radii)), usual_disagreement(world, space, logs)

    def dynamics_of(tasks: list[TaskEstimate], radius: float = torch.inf) -> TaskDynamics:
        z = space.z(torch.stack([each.task for each in tasks]))
        return TaskDynamics(world, z, tasks, tolerated=radius * usual)

    some = imagined_tasks(
        world, space, config.policy, TASKS, torch_rng(config.seed, "rewards", device=logged.obs.device)
    )
    rewards = dynamics_of(some).rewards(logged.rows(slice(logged.size // 4 + 1))).flatten()
    net.expect(rewards, settings.discount)
    starts, worst = (
        starts_among([first_states(logs.data)], [logged.obs]),
        Rewards.of(rewards, world.domain.can_end).worst,
    )
    learner, turns = PolicyLearner(net, settings, starts, worst), max(1, round(settings.length / settings.horizon))
    clone, *kept = (deepcopy(net) for _ in range(1 + len(radii)))

    def train(steps: range, generator: torch.Generator) -> dict[str, float]:
        tasks, learner.obs, history = imagined_tasks(world, space, config.policy, TASKS, generator), None, []
        for step in steps:
            # A few tasks at a time give way to new ones, after about as long as a rollout lasts.
            done, (rung, own_step) = slice(step % turns, None, turns), divmod(step, updates)
            tasks[done] = imagined_tasks(world, space, config.policy, len(tasks[done]), generator)
            learner.restart(done, generator)
            policy, dynamics = wired(net, world, space, tasks), dynamics_of(tasks, radii[rung])
            history.append(learner.update(policy, dynamics, own_step, updates, generator))
            kept[rung].load_state_dict(net.state_dict())
            if step < int(WARM_UP * updates):  # the actor has not moved yet, so the critic is the clone's
                clone.load_state_dict(net.state_dict())
        metrics = {name: torch.stack([entry[name] for entry in history]).mean().item() for name in history[0]}
        if watch:
            metrics["training_return"] = watch(wired(net, world, space, training_tasks(world, space)[:WATCHED]))
        return metrics

    train_in_rounds(run, "imagination", settings.updates, nn.ModuleList([learner, clone, *kept]), train, size=ROUND)
    return Candidates(clone, dict(zip(radii, kept, strict=True)))
