"""Learning that needs no model: an objective's encoder, and the backbone that acts on it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..config import PolicySettings
from ..data.logs import Logs, Transitions
from ..data.sampler import PolicySampler, Sampler
from ..methods.backbone import Backbone, ZPolicy
from ..methods.objective import Contexts, Objective, Setup
from ..methods.registry import find_backbone
from ..model.domain import Domain
from ..model.world import Encoder
from ..planners.actor_critic import ActorCritic
from ..planners.sac import BRAC, SAC, Batch, learn_from, lr_factor
from ..seeds import global_seed, torch_rng
from .rounds import Journal, cosine_schedule, train_in_rounds

WARM_UP = 50  # updates
SCALED_TASKS = 64
POOLED_CONTEXTS = 1024  # encoded for each round of updates, where the encoder is frozen


def learn_encoder(run: Journal, kind: type[Objective], domain: Domain, logs: Logs) -> Encoder:
    """Frozen, but for the part that is to be learned with the policy."""
    settings, generator = run.config.model, torch_rng(run.config.seed, "encoder weights")
    with global_seed(generator):
        objective = kind(Setup(run.config, domain, logs.task_count, generator)).to(logs.offsets.device)
    encoder, sampler = objective.encoder, Sampler(logs, settings.held_out)

    def loss(generator: torch.Generator, progress: float) -> Tensor:
        return objective.loss(Contexts.draw(encoder, domain, sampler, settings, generator, progress, full=True))

    if objective.has_loss:
        _minimise(run, "encoder", objective, loss, settings.updates, settings.learning_rate)
        encoder.net.requires_grad_(False)
    return encoder


def learn_backbone(run: Journal, domain: Domain, encoder: Encoder | None, logs: Logs) -> Backbone:
    config, device = run.config, logs.offsets.device
    backbone = find_backbone(config)(config, domain, encoder, torch_rng(config.seed, "policy weights")).to(device)
    if isinstance(backbone, ZPolicy):
        _learn_actor_critic(run, backbone, logs)
    else:
        stage, loss = "macaw" if config.method == "macaw" else "transformer", backbone.loss_on(logs)
        settings = getattr(config, stage)
        _minimise(run, stage, backbone, lambda generator, _: loss(generator), settings.updates, settings.learning_rate)
    backbone.requires_grad_(False).zero_grad()
    return backbone


def _minimise(
    run: Journal,
    stage: str,
    module: nn.Module,
    loss_of: Callable[[torch.Generator, float], Tensor],
    updates: int,
    rate: float,
) -> None:
    weights = [each for each in module.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(weights, betas=(0.9, 0.99), fused=True)

    def train(steps: range, generator: torch.Generator) -> dict[str, float]:
        losses = []
        with global_seed(generator):
            for step in steps:
                optimiser.param_groups[0]["lr"] = rate * cosine_schedule(step, updates, WARM_UP)
                optimiser.zero_grad()
                (loss := loss_of(generator, step / updates)).backward()
                nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
                optimiser.step()
                losses.append(loss.detach())
        return {"loss": torch.stack(losses).mean().item()}

    train_in_rounds(run, stage, updates, module, train, optimiser)


def _learn_actor_critic(run: Journal, backbone: ZPolicy, logs: Logs) -> None:
    """z comes from single episodes, so that the policy meets it as noisy as it will be in a test."""
    config, settings = run.config, run.config.policy
    assert backbone.encoder is not None
    learner = _new_learner(backbone.net, settings, torch_rng(config.seed, "regulariser weights"))
    contexts, sampler = Sampler(logs, config.model.held_out), PolicySampler(logs, settings.best_share)
    unfrozen = [each for each in backbone.parameters() if each.requires_grad]
    optimiser = torch.optim.Adam(unfrozen, fused=True) if unfrozen else None
    if not backbone.encoder.net.flat.requires_grad:
        generator = torch_rng(config.seed, "scale of z", device=logs.offsets.device)
        with torch.no_grad():
            backbone.fit_scale(backbone.encode(contexts.rows(contexts.tasks(SCALED_TASKS, generator), 256, generator)))

    def draw(tasks: Tensor, count: int, generator: torch.Generator) -> Batch:
        z = backbone.encode(contexts.episode_rows(tasks, 2 * config.model.context_rows, generator))
        rows = sampler.draw(tasks, max(1, count // (2 * len(tasks))), generator)
        return _halves_batch(logs.data.rows(rows), backbone.scaler(z))

    def train(steps: range, generator: torch.Generator) -> dict[str, float]:
        if not optimiser:
            tasks = torch.randint(logs.task_count, (POOLED_CONTEXTS,), generator=generator, device=generator.device)
            pool = draw(tasks, len(steps) * settings.learner.batch, generator)
            return {"critic_loss": learn_from(learner, pool, steps, settings.updates, generator)}
        losses = []
        for step in steps:
            batch = draw(contexts.tasks(config.model.tasks_per_batch, generator), settings.learner.batch, generator)
            factor = lr_factor(step, settings.updates)
            optimiser.param_groups[0]["lr"] = settings.learner.learning_rate * factor
            optimiser.zero_grad()
            noise = torch.randn(batch.action.shape, generator=generator, device=generator.device)
            learner.critic_loss(batch, noise).backward()
            optimiser.step()
            losses.append(learner.update(batch._replace(task=batch.task.detach()), step, generator, factor))
        return {"critic_loss": torch.stack(losses).mean().item()}

    train_in_rounds(run, "actor-critic", settings.updates, nn.ModuleList([learner, backbone.encoder]), train, optimiser)


def _new_learner(net: ActorCritic, settings: PolicySettings, generator: torch.Generator) -> SAC:
    if settings.regulariser == "brac":
        return BRAC(net, settings.learner, settings.kl_weight, generator)
    return SAC(net, settings.learner)


def _halves_batch(rows: Transitions, tasks: Tensor) -> Batch:
    """From [tasks, rows], where the first half of each task's rows are to be imitated."""
    count = rows.reward.shape[1]
    imitate = (torch.arange(count, device=tasks.device) < count // 2).float().repeat(len(tasks))
    obs, action, reward, next_obs, terminated, _ = (column.flatten(0, 1) for column in rows)
    return Batch(obs, tasks.repeat_interleave(count, dim=0), action, reward, next_obs, (~terminated).float(), imitate)
