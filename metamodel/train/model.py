"""From logs to a frozen meta-model and its task space."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from math import inf

import torch
from torch import Tensor, nn

from ..collect.simulators import action_bounds
from ..config import Config, ModelSettings
from ..data.history import Layout
from ..data.logs import Logs
from ..data.sampler import Sampler
from ..envs import Family
from ..levelling import Budget
from ..methods.focal import focal_loss
from ..methods.objective import Contexts
from ..model.domain import Domain
from ..model.linear import LinearModel, unexcited
from ..model.losses import decoder_loss, free_run_loss
from ..model.task import TaskSpace
from ..model.world import Encoder, Structure, WorldModel
from ..planners.soap import Soap
from ..seeds import torch_rng
from .free_runs import RUNS, became_linear, steps_ahead
from .rounds import Journal, cosine_schedule, round_size, train_in_rounds
from .stages import trains_jointly
from .structure import choose_structure, probe_errors

WARM_UP = 100  # updates, or a tenth of them
CHECKED_TASKS = 32
AMORTISED = 0.2  # of the updates come before each task's z is refined
Z_JITTER, FOLLOWING = 0.02, 0.3  # noise on a refined z, and the weight of the encoder's distance from it
LASSO = 0.3  # on past inputs, where a batch is as large as the logs. Like noise, it falls with the root of their rows
GOING_ON = 0.25  # of the updates, for a model that has already learned from other logs


class Trainer(nn.Module):
    """SOAP for the dynamics ensemble, which is most of the work, and Adam for the rest."""

    def __init__(self, world: WorldModel, settings: ModelSettings, z: Tensor | None = None, rows: float = inf) -> None:
        """`z` [tasks, z] is given if it is to be refined. The logs have so many `rows`."""
        super().__init__()
        self.world, self.settings, ensemble = world, settings, world.dynamics.net
        self.lasso = LASSO * min(1, settings.tasks_per_batch * settings.rows_per_task / rows) ** 0.5
        self.budget = Budget(settings.updates, untrained=-1.0)  # the average change is one standard deviation off
        self.soap = Soap(ensemble, settings.weight_decay) if settings.optimiser == "soap" else None
        self.z = None if z is None else nn.Parameter(z)
        rest = [each for each in self.parameters() if not (self.soap and each is ensemble.flat)]
        self.adam = torch.optim.AdamW(rest, betas=(0.9, 0.99), weight_decay=settings.weight_decay, fused=True)

    def step(self, loss: Tensor, step: int) -> None:
        updates = self.settings.updates
        rate = self.settings.learning_rate * cosine_schedule(step, updates, min(WARM_UP, updates // 10 + 1))
        rate *= self.budget.annealing(step)
        self.adam.param_groups[0]["lr"] = rate
        self.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0, foreach=True)
        self.adam.step()
        if self.soap:
            self.soap.step(self.world.dynamics.net.flat, rate, step)
        if self.world.domain.layout.history:
            self.world.dynamics.shrink_past(self.world.domain.layout, rate * self.lasso)


def unicorn_ss_loss(
    world: WorldModel, sampler: Sampler, settings: ModelSettings, generator: torch.Generator, ahead: int = 0
) -> Tensor:
    """UNICORN-SS (Li et al., 2024): -log p(s', r | s, a, z) + w * FOCAL(z). A frozen encoder leaves the first part."""
    contexts = Contexts.draw(world.encoder, world.domain, sampler, settings, generator)
    count = len(contexts.tasks) // 2
    reconstruction = _reconstruction(
        world, sampler, settings, contexts.tasks[:count], contexts.z[:count], generator, ahead
    )
    return reconstruction + settings.focal_weight * focal_loss(contexts.z, contexts.tasks)


def refining_loss(
    world: WorldModel, z: Tensor, sampler: Sampler, settings: ModelSettings, generator: torch.Generator, ahead: int
) -> Tensor:
    """Each task's own `z` [tasks, z] learns with the decoder, and the encoder follows it (Kim et al., 2018).

    An encoded context tells only part of the physics, and the decoder would guess the rest from what the task's expert
    does. A policy could then seem to make its robot lighter by acting as a light one does.
    """
    contexts = Contexts.draw(world.encoder, world.domain, sampler, settings, generator)
    tasks = contexts.tasks[: len(contexts.tasks) // 2]
    jitter = Z_JITTER * torch.randn(z[tasks].shape, generator=generator, device=z.device)
    reconstruction = _reconstruction(world, sampler, settings, tasks, z[tasks] + jitter, generator, ahead)
    return reconstruction + FOLLOWING * (contexts.z - z[contexts.tasks].detach()).square().mean()


def _reconstruction(
    world: WorldModel,
    sampler: Sampler,
    settings: ModelSettings,
    tasks: Tensor,
    z: Tensor,
    generator: torch.Generator,
    ahead: int,
) -> Tensor:
    rows_per_task = settings.rows_per_task * settings.tasks_per_batch // len(tasks)
    tasks = tasks.expand(world.members, -1)
    loss = decoder_loss(world, sampler.rows(tasks, rows_per_task, generator), z, generator)
    if world.domain.layout.history and ahead > 1:
        runs = sampler.stretches(tasks, -(-RUNS // len(z)), ahead, generator)
        loss = loss + free_run_loss(world, *runs, z)
    return loss


def learn_model(
    run: Journal,
    logs: Logs,
    family: Family | None,
    device: torch.device,
    encoder: Encoder | None = None,
    start: WorldModel | None = None,
    stage: str = "model",
) -> tuple[WorldModel, TaskSpace]:
    """With a frozen `encoder`, the model is trained on its z. Otherwise the two are trained together."""
    seed, settings, domain = run.config.seed, run.config.model, domain_of(run.config, logs, family)
    if stage == "all-tasks":
        settings = replace(settings, updates=max(1, round(GOING_ON * settings.updates)))
    world = (_resumed(run.config, start, domain) if start else _untrained(run, domain, logs)).to(device)
    world.encoder = encoder or world.encoder
    sampler, head = Sampler(logs.to(device), settings.held_out), world.dynamics
    linear = LinearModel.of(world.domain, sampler.logs)
    if stage == "model" and (unknown := linear.unknown_commands(world.domain)):
        warnings.warn(unexcited(unknown, run.config.columns.action, domain.layout.history), stacklevel=1)
    if head.net.skip and not start:  # gradient descent would be slow to find it, in inputs that are so alike
        head.net.flat.data = head.add_linear(head.net.flat, linear.weights)
    refines = settings.refine and trains_jointly(run.config) and world.structure.dynamics == "gain"
    refines &= logs.task_count > settings.z_size  # fewer would each take a direction of their own, and share nothing
    own_z = torch.zeros(logs.task_count, settings.z_size, device=device) if refines else None
    trainer = Trainer(world, settings, own_z, logs.data.size)

    def train(steps: range, generator: torch.Generator) -> dict[str, float]:
        total = torch.zeros((), device=device)
        z = trainer.z if steps.start >= AMORTISED * settings.updates else None
        loss_of = partial(unicorn_ss_loss, world) if z is None else partial(refining_loss, world, z)
        for step in steps:
            ahead = steps_ahead(step, settings.updates, is_trained=bool(start))
            trainer.step(loss := loss_of(sampler, settings, generator, ahead), step)
            total += loss.detach()
        if z is None and trainer.z is not None:
            trainer.z.detach().copy_(_encoded_tasks(world, sampler, generator))
        return {"loss": total.item() / len(steps), **_held_out_errors(world, sampler, torch_rng(seed, device=device))}

    def end(entry: Mapping[str, float]) -> int:
        trainer.budget.record(int(entry["step"]), -(entry["held_out_error"] ** 0.5), round_size(settings.updates))
        return trainer.budget.end

    train_in_rounds(run, stage, settings.updates, trainer, train, trainer.adam, None if domain.layout.history else end)
    world.requires_grad_(False).zero_grad()
    generator, tasks = torch_rng(seed, "task space", device=device), torch.arange(logs.task_count, device=device)
    z = _encoded_tasks(world, sampler, generator) if trainer.z is None else trainer.z.detach()
    if domain.layout.history and became_linear(world, linear, sampler, tasks[:CHECKED_TASKS], z[:CHECKED_TASKS]):
        run.progress.say("model: a linear one predicts free runs as well as the network, and takes its place")
    if head.net.skip:  # so that the members disagree about what the logs leave open
        head.net.flat.data = head.add_linear(head.net.flat, linear.guesses(world.members))
    if world.structure == ("shared", "shared"):  # no direction of z does anything, so all tasks lie at the origin
        return world, TaskSpace(settings.z_size, 1, logs.task_count).to(device)
    return world, TaskSpace.of(world, z, sampler.rows(tasks, 64, generator))


def domain_of(config: Config, logs: Logs, family: Family | None) -> Domain:
    generator, layout = torch_rng(config.seed, "domain"), Layout.of(logs)
    if family is None:
        return Domain.of(logs.data, generator, layout=layout)
    use_symmetries = config.model.symmetries and layout.is_plain
    symmetries: list[tuple[Tensor, Tensor]] = [
        (torch.from_numpy(obs), torch.from_numpy(action)) for obs, action in family.symmetries() if use_symmetries
    ]
    return Domain.of(logs.data, generator, action_bounds(family), family.alive_between, symmetries, layout)


def _untrained(run: Journal, domain: Domain, logs: Logs) -> WorldModel:
    generator = torch_rng(run.config.seed, "model weights")
    world = WorldModel(domain, _structure(run, domain, logs), run.config.model, generator)
    if not domain.has_rewards:  # that head is never trained, and predicts the logs' zeros
        for weights in world.rewards.parameters():
            nn.init.zeros_(weights)
    return world


def _resumed(config: Config, start: WorldModel, seen: Domain) -> WorldModel:
    """The weights and scales of `start`, not yet calibrated, with its limits widened to take in what is now `seen`."""
    domain = deepcopy(start.domain)
    domain.action_low = domain.action_low.minimum(seen.action_low)
    domain.action_high = domain.action_high.maximum(seen.action_high)
    domain.moving = domain.moving.maximum(seen.moving)
    if not domain.can_end:
        domain.learns_termination = seen.learns_termination
    world = WorldModel(domain, start.structure, config.model, torch.Generator(), bool(start.encoder.attention))
    for name, part in world.named_children():
        if part is not domain:
            part.load_state_dict(start.get_submodule(name).state_dict())
    world.encoder.requires_grad_(trains_jointly(config))
    return world


def _structure(run: Journal, domain: Domain, logs: Logs) -> Structure:
    settings = run.config.model
    if run.config.method == "pooled" or logs.task_count == 1:
        return Structure("shared", "shared")
    if settings.structure == "concatenated":
        return Structure("free", "free" if domain.has_rewards else "shared")
    if not domain.has_rewards:  # tasks can differ in their dynamics alone, so there is nothing to probe
        return Structure("gain", "shared")
    if not (errors := run.restore("structure")[1]):
        with run.progress.stage("structure", settings.probe_updates) as advance:
            sampler, generator = Sampler(logs, settings.held_out), torch_rng(run.config.seed, "structure")
            errors = probe_errors(domain, sampler, settings.probe_updates, generator, advance)
        run.save("structure", {}, errors)
    run.set_metrics("structure", [errors])
    structure = choose_structure(errors)
    run.progress.say(f"structure: dynamics are '{structure.dynamics}' and the reward is '{structure.reward}'")
    return structure


@torch.no_grad()
def _encoded_tasks(world: WorldModel, sampler: Sampler, generator: torch.Generator) -> Tensor:
    """[tasks, z], in one tensor from the start: small pieces would pin each batch's freed memory."""
    tasks = torch.arange(sampler.logs.task_count, device=generator.device)
    z = torch.empty(len(tasks), world.encoder.net.shapes[-1][-1], device=generator.device)
    for some in tasks.split(CHECKED_TASKS):
        z[some] = world.encode(sampler.rows(some, 2048, generator))
    return z


@torch.no_grad()
def _held_out_errors(world: WorldModel, sampler: Sampler, generator: torch.Generator) -> dict[str, float]:
    tasks = sampler.tasks(CHECKED_TASKS, generator)
    z, rows = world.encode(sampler.rows(tasks, 128, generator)), sampler.held_out_rows(tasks, 128, generator)
    errors = {"held_out_error": z, "wrong_task_error": z.roll(1, 0)}
    outputs = world.domain.layout.observed + world.domain.has_rewards
    return {name: world.at(own).fit(rows).errors[..., :outputs].square().mean().item() for name, own in errors.items()}
