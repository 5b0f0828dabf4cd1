"""One round of learning: fine-tune the ensemble, judge the last episode by its real return, and
improve the policy in the model. It changes nothing that it is given."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data.glitches import glitchy_rows
from ..data.logs import Transitions, draw_rows
from ..model.domain import Domain
from ..model.losses import decoder_loss
from ..model.reward import Objective
from ..model.task import TaskEstimate
from ..planners.actor_critic import ActorCritic
from ..planners.networks import in_float32
from ..planners.sac import lr_factor
from ..planners.soap import Soap
from ..progress import Progress
from ..seeds import torch_rng
from .choice import WIDER, Trials, judged
from .correction import FEWEST_ROWS
from .held_out import blocks_of, free_run_errors, runs_better
from .imagination import ImaginedTask
from .trained import TrainedModel

EXPLORATION = 0.2  # the noise on real actions while the model is poor, in half ranges
DOUBT = 0.05  # the spread of the members' guesses of a new task, as their first layers see it
GUESS_RATE = 10  # a factor on the rate at which those guesses learn
REHEARSED, OWN, ROWS = 14, 10, 16  # groups of each kind in a member's batch, and the rows of a group
ROWS_A_GROUP = 150  # of the task's own that it takes to earn another of those
TUNING_RATE, WARM_UP = 2e-3, 20
TUNING_FOLDS = 8  # of the new steps, of which one is held out
TUNING_COST = 0.15  # of an update of the policy, for the time that is left


class Episodes(NamedTuple):
    rows: Transitions
    """All the steps of the task."""
    latest: Transitions
    """Those since the last round. They count as one episode."""
    played_by: ActorCritic


@torch.no_grad()
def learned(
    model: TrainedModel,
    radius: float,
    trials: Trials,
    estimate: TaskEstimate,
    episodes: Episodes,
    objective: Objective | None,
    goals: Tensor | None,
    updates: int,
    seed: int,
    progress: Progress,
) -> tuple[TrainedModel, Trials]:
    """`model` is that of the logs alone, and `radius` the present one. With no `objective`, only the model learns.
    `goals` are as in `ImaginedTask`."""
    # Returns cannot show that a radius is too wide until a robot falls, so it stays near the one that was validated.
    model, widest = replace(model, radius=radius), WIDER * model.radius
    generator = torch_rng(seed, "learning", trials.rounds, device=model.device)
    trials, (rows, latest, played_by) = trials._replace(rounds=trials.rounds + 1), episodes
    is_new_reward = bool(objective and objective.reward and not objective.reward.matches(trials.learned_for))
    tuning = round(model.config.adapt.tuning * updates) * (rows.size >= FEWEST_ROWS)
    updates *= bool(objective)
    with progress.stage("learning", round(TUNING_COST * tuning) + updates * (1 + is_new_reward)) as advance:
        tuned, fallback = model, None
        if tuning:
            tuned, model = _tuned(model, estimate, episodes, tuning, generator, lambda: advance(TUNING_COST))
        if not (objective and updates):
            return model, trials

        task = ImaginedTask(tuned, estimate, rows, objective, goals)
        is_whole = latest.size and not latest.terminated.any()
        steps = latest.size if is_whole else int(model.memory.episodes[1].max())
        if is_new_reward and objective.reward:
            trials = trials.without_returns()._replace(learned_for=objective.reward.fingerprint(goals))
        elif latest.size and goals is None:  # returns under different goals say nothing of which policy is better
            trials = trials._replace(clone_has_played=trials.clone_has_played or played_by is model.clone)
            # A first episode is spent finding the task, so it says too little to call the clone in.
            has_rival = objective.is_plain and not trials.clone_has_played and trials.promised is not None
            untried = {model.clone: task.promise(model.clone, steps, generator)} if has_rival else {}
            trials, fallback, radius = judged(
                trials, played_by, _earned(task, latest, steps), task.scale, untried, model.radius
            )
            if model.config.imagination.radius == "auto":
                model = replace(model, radius=min(radius, widest))
                task = ImaginedTask(replace(tuned, radius=model.radius), estimate, rows, objective, goals)
        newest = task.improved(fallback or trials.newest or played_by, is_new_reward, updates, generator, advance)

    trials = trials._replace(playing=fallback or newest, newest=newest, explores=trials.explores and objective.is_plain)
    promised = task.promise(fallback or newest, steps, generator, EXPLORATION * trials.explores)
    return model, trials._replace(promised=promised, steps=steps)


@in_float32()
def _earned(task: ImaginedTask, episode: Transitions, steps: int) -> float:
    """The mean reward of a step. An episode that terminates earns nothing in the rest of its `steps`."""
    modelled = task.dynamics.rewards(episode)[0]
    rewards = modelled if task.objective.reward else episode.reward.where(episode.reward.isfinite(), modelled)
    return rewards.sum().item() / max(episode.size, steps * int(episode.terminated.sum()))


def _tuned(
    model: TrainedModel,
    estimate: TaskEstimate,
    episodes: Episodes,
    updates: int,
    generator: torch.Generator,
    advance: Callable[[], None],
) -> tuple[TrainedModel, TrainedModel]:
    """The models to imagine in, and to keep. Each is the fine-tuned one, unless that clearly predicts some of the
    latest rows worse: as it is, and with a residual."""
    rows = episodes.rows
    new = min(episodes.latest.size, rows.size) if episodes.latest.size >= FEWEST_ROWS else rows.size
    held_out = blocks_of(new, TUNING_FOLDS, model.world.domain.layout)[TUNING_FOLDS // 2] + rows.size - new
    seen = rows.rows(torch.ones(rows.size, dtype=torch.bool).index_fill(0, held_out.flatten(), False))
    tuned = fine_tuned(model, estimate, seen, updates, generator, advance)

    def better(prepared: Callable[[TrainedModel], TaskEstimate]) -> TrainedModel:
        rivals = (each.dynamics([prepared(each)]).ensemble for each in (model, tuned))
        old, new = (free_run_errors(each, rows.rows(held_out[None])) for each in rivals)
        return model if runs_better(old, new, held_out.numel()) else tuned

    return better(lambda _: estimate), better(lambda each: each.estimator.corrected(estimate, seen))


def fine_tuned(
    model: TrainedModel,
    estimate: TaskEstimate,
    rows: Transitions,
    updates: int,
    generator: torch.Generator,
    advance: Callable[[], None],
) -> TrainedModel:
    """A copy of the model that has learned `rows`, and rehearsed the logs so as to forget no other gait.

    Each member learns the rows under its own guess of what else the task is: one more input, which the logs never
    had, and whose weights start at random. The members then agree only where those rows make them, and not on gaits
    that the task has never tried.
    """
    world, memory, domain, device = deepcopy(model.world), model.memory, model.world.domain, model.device
    with in_float32():
        modelled = model.dynamics([estimate]).rewards(rows)[0]
    rows = rows._replace(reward=rows.reward.where(rows.reward.isfinite(), modelled))
    rows, news = domain.reflect(rows, estimate.symmetry), model.estimator.news(rows)[:, 0] + 1e-3
    rows = rows._replace(action=domain.action.restore(domain.action(rows.action) @ estimate.motors))
    pool, z = (
        Transitions.join([memory.data, rows]),
        model.space.z(torch.cat([model.space.anchors, estimate.task[None]])),
    )
    own = min(OWN, 1 + rows.size // ROWS_A_GROUP)  # a few rows would be learned by heart

    ensemble, heads = world.dynamics.net, nn.ModuleList([world.dynamics, world.rewards]).requires_grad_()
    bias = ensemble.layers(ensemble.flat.detach())[0][1]
    guesses = (DOUBT * torch.randn(bias.shape, generator=generator, device=device)).requires_grad_()
    is_own = (torch.arange((REHEARSED + own) * ROWS, device=device) >= REHEARSED * ROWS)[:, None]
    soap = Soap(ensemble, 0.0)
    adam = torch.optim.Adam([each for each in heads.parameters() if each is not ensemble.flat], fused=True)
    adam.add_param_group({"params": guesses})
    for step in range(updates):
        tasks = torch.randint(memory.task_count, (REHEARSED,), generator=generator, device=device)
        starts, lengths = (x[tasks].expand(world.members, -1) for x in (memory.offsets, memory.offsets.diff()))
        drawn = torch.multinomial(news, world.members * own * ROWS, True, generator=generator).view(-1, own, ROWS)
        batch = pool.rows(torch.cat([draw_rows(starts, lengths, ROWS, generator), memory.data.size + drawn], dim=1))
        heads.zero_grad()
        guesses.grad = None
        with torch.enable_grad():
            told = torch.cat([z[tasks], z[-1:].expand(own, -1)])
            decoder_loss(world, batch, told, generator, ensemble.weights().with_bias(guesses * is_own)).backward()
        nn.utils.clip_grad_norm_(heads.parameters(), 1.0, foreach=True)
        rate = adam.param_groups[0]["lr"] = TUNING_RATE * min(1, (step + 1) / WARM_UP) * lr_factor(step, updates)
        adam.param_groups[1]["lr"] = GUESS_RATE * rate
        adam.step()
        soap.step(ensemble.flat, rate, step)
        advance()
    heads.requires_grad_(False).zero_grad()
    tuned = replace(model, world=world, usual=0.0)
    bias += guesses
    return tuned


def without_glitches(rows: Transitions, domain: Domain, quiet: bool) -> Transitions:
    present = domain.layout.present
    readings = rows._replace(obs=rows.obs[:, :present], next_obs=rows.next_obs[:, :present]).to("cpu")
    with warnings.catch_warnings(action="ignore") if quiet else nullcontext():
        return rows.rows(~glitchy_rows("the agent's experience", readings)) if rows.size else rows
