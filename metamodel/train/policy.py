"""The offline policy: it clones the logs' best episodes, and then learns in the model, over imagined tasks."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn

from ..adapt.context import no_context
from ..adapt.imagination import ground_of
from ..adapt.wiring import wired
from ..config import PolicySettings
from ..data.logs import Logs
from ..data.sampler import PolicySampler
from ..model.dynamics import TaskDynamics
from ..model.estimate import TaskEstimate
from ..model.task_space import TaskSpace
from ..model.world import WorldModel
from ..planners.actor_critic import ActorCritic
from ..planners.learner import WARM_UP, PolicyLearner
from ..planners.policy import Policy
from ..planners.sac import lr_factor
from ..seeds import torch_rng
from .rounds import Journal, train_in_rounds

CLONED_ROWS, CLONING_RATE = 256, 3  # a factor on the learning rate: cloning is supervised, and bears long steps
CLONING_NOISE = 0.1  # on what the clone is told, so that an estimate need not be exact
TASKS, ROUND = 21, 100  # side by side; and updates between checkpoints
NOMINAL_SHARE = 0.5  # of the faults are in the nominal task, and the rest in any
# In a faulty task, each motor's chance of being so. Another chance is that the motors are coupled.
DEAD, WEAK_OR_STRONG, REVERSED, COUPLED = 0.2, 0.2, 0.1, 0.2
GAINS, COUPLING = (0.2, 1.5), 0.25  # their range, and its standard deviation
WATCHED = 10  # training tasks

Watch = Callable[[Policy], float]


@torch.no_grad()
def learn_policy(
    run: Journal, world: WorldModel, space: TaskSpace, logs: Logs, watch: Watch | None
) -> tuple[ActorCritic, ActorCritic]:
    """The policy that has learned in the model, and the clone that it began as, which has a critic of its own too.

    `watch` gives a return in the first training tasks, for the learning curve. Nothing is chosen by it.
    """
    domain, generator = world.domain, torch_rng(run.config.seed, "policy weights")
    net = domain.new_policy(space.size + domain.action_size, run.config.policy.learner.width, generator, critics=1)
    for part in (net.actor, net.critics):  # the logs say nothing of what to make of a motor's strength
        part.layers(part.flat)[0][0][:, domain.obs_size + space.size :][:, : domain.action_size] = 0
    net, logs = net.to(space.centre.device), logs.to(space.centre.device)
    _clone(run, net, world, space, logs)
    if domain.has_rewards and run.config.imagination.updates:  # or the clone is a start for the user's own reward
        return net, _imagine(run, net, world, space, logs, watch)
    return net, net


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
    identity, can_stop = torch.eye(size, device=device), (domain.action_low <= 0) & (domain.action_high >= 0)
    fault = (gains.diag_embed() + coupling * (1 - identity) - identity) * can_stop * can_stop[:, None]
    motors = identity + fault * is_faulty[..., None] * domain.action.std / domain.action.std[:, None]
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
    run: Journal, net: ActorCritic, world: WorldModel, space: TaskSpace, logs: Logs, watch: Watch | None
) -> ActorCritic:
    """Returns the clone."""
    config, settings = run.config, run.config.imagination
    updates = settings.updates

    def dynamics_of(tasks: list[TaskEstimate]) -> TaskDynamics:
        return TaskDynamics(world, space.z(torch.stack([each.task for each in tasks])), tasks)

    generator = torch_rng(config.seed, "ground", device=space.centre.device)
    some = imagined_tasks(world, space, config.policy, TASKS, generator)
    ground = ground_of(dynamics_of(some), logs, no_context(world.domain), generator)
    net.expect(ground.rewards, settings.discount)
    learner, turns = PolicyLearner(net, settings), max(1, round(settings.length / settings.horizon))
    clone = deepcopy(net)

    def train(steps: range, generator: torch.Generator) -> dict[str, float]:
        tasks, learner.obs, history = imagined_tasks(world, space, config.policy, TASKS, generator), None, []
        for step in steps:
            # A few tasks at a time give way to new ones, after about as long as a rollout lasts.
            done = slice(step % turns, None, turns)
            tasks[done] = imagined_tasks(world, space, config.policy, len(tasks[done]), generator)
            learner.restart(done, ground, generator)
            policy = wired(net, world, space, tasks)
            history.append(learner.update(policy, dynamics_of(tasks), ground, step, updates, generator))
            if step < int(WARM_UP * updates):  # the actor has not moved yet
                clone.critics.load_state_dict(net.critics.state_dict())
        metrics = {name: sum(entry[name] for entry in history) / len(history) for name in history[0]}
        if watch:
            metrics["training_return"] = watch(wired(net, world, space, training_tasks(world, space)[:WATCHED]))
        return metrics

    train_in_rounds(run, "imagination", updates, nn.ModuleList([learner, clone]), train, size=ROUND)
    return clone
