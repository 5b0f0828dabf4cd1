"""How well the model predicts an episode that its context did not include.

Errors are mean squares over the next observation's columns and the reward, each in units of the logs' spread:
that of a step's change for the observation, so that predicting the average change scores about 1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.logs import Transitions
from ..model.dynamics import TaskDynamics
from ..model.predict import Rollout
from ..model.reward import Outlook
from ..model.world import BAND_STEPS

HORIZONS = (1, 2, 5, 10, 20)
Z_90 = 1.6449
BAND_STARTS = 8


def one_step_error(dynamics: TaskDynamics, episode: Transitions) -> float:
    return step_errors(dynamics, episode).mean().item()


def median_error(dynamics: TaskDynamics, episode: Transitions) -> float:
    """Of a typical step. A few wild ones, such as a robot's impacts, can decide the mean."""
    return step_errors(dynamics, episode).median().item()


def step_errors(dynamics: TaskDynamics, episode: Transitions) -> Tensor:
    """[rows]"""
    domain, step = dynamics.world.domain, dynamics.step(episode.obs, episode.action)
    errors = (
        domain.observed(step.next_obs - episode.next_obs) / domain.change.std,
        (step.reward - episode.reward)[:, None] / domain.reward.std,
    )
    return torch.cat(errors, dim=-1).square().mean(-1)


def standard_scores(dynamics: TaskDynamics, episode: Transitions) -> Tensor:
    """[rows, columns that ever change] absolute errors in predicted standard deviations."""
    predicted = dynamics.predict(episode.obs, episode.action)
    errors = (
        torch.cat([dynamics.world.domain.observed(episode.next_obs), episode.reward[:, None]], dim=-1) - predicted.mean
    )
    moving = torch.cat([dynamics.world.domain.moving > 0, torch.ones(1, dtype=torch.bool, device=errors.device)])
    return (errors.abs() / predicted.std)[:, moving]


def coverage(dynamics: TaskDynamics, episode: Transitions) -> float:
    """The share of true values inside their central 90% interval."""
    return (standard_scores(dynamics, episode) <= Z_90).float().mean().item()


def interval_scale(scores: Sequence[Tensor]) -> Tensor:
    """The factor on the standard deviation that would have put 90% of these scores inside their interval."""
    flat = torch.cat([score.flatten() for score in scores])
    return flat.kthvalue(max(1, round(0.9 * len(flat)))).values / Z_90


def logged_rollout(dynamics: TaskDynamics, states: Tensor, actions: Tensor) -> Rollout:
    """From the first of states [starts, steps, obs], given the exogenous inputs of all."""
    layout = dynamics.layout
    exogenous = states[..., layout.observed : layout.present] if layout.exogenous else None
    return dynamics.rollout(states[:, 0], actions, exogenous=exogenous)


def band_stretches(dynamics: TaskDynamics, episode: Transitions) -> Tensor:
    """[steps, values] how far each true value lies from the middle of a rollout's 90% band, in half widths."""
    steps = max(min(BAND_STEPS, episode.size), episode.size // 2 * bool(dynamics.layout.history))
    starts = torch.linspace(0, episode.size - steps, BAND_STARTS, device=episode.obs.device).long()
    rows = starts[:, None] + torch.arange(steps, device=starts.device)
    path = logged_rollout(dynamics, episode.obs[rows], episode.action[rows])
    stretches = (2 * dynamics.world.domain.observed(episode.next_obs[rows]) - path.low - path.high).abs() / (
        path.high - path.low + 1e-30
    )
    return stretches[..., dynamics.world.domain.moving > 0].transpose(0, 1).flatten(1)


def band_scales(stretches: Sequence[Tensor], rows: int) -> Tensor:
    """[steps] the factors that put 90% of new values inside. The last stands for all later steps. As in conformal
    prediction, more must be inside here if the stretches come from few distinct `rows`."""
    level = min(0.99, 0.9 * (1 + BAND_STEPS / rows))
    longest = min(BAND_STEPS, max(map(len, stretches)))
    ends = [*range(1, longest), None]
    by_step = [torch.cat([each[step:end].flatten() for each in stretches]) for step, end in enumerate(ends)]
    scales = torch.stack([values.quantile(level) if len(values) else values.new_ones(()) for values in by_step])
    return scales[torch.arange(BAND_STEPS).clamp(max=longest - 1)].nan_to_num(1).clamp(0.2, 20)


def open_loop(dynamics: TaskDynamics, episode: Transitions, starts: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Predicted and true observations [starts, steps, obs], replaying the episode's actions from each start."""
    rows = starts[:, None] + torch.arange(steps, device=starts.device)
    layout, logged = dynamics.layout, episode.rows(rows.T)
    outlook = Outlook(exogenous=logged.obs[..., layout.observed : layout.present])
    path = dynamics.facing(outlook).roll_out(logged.obs[0], lambda step, _: logged.action[step], steps).next_obs
    predicted, true = (x[..., : layout.observed].transpose(0, 1) for x in (path, logged.next_obs))
    return predicted, true


def multi_step_errors(dynamics: TaskDynamics, episode: Transitions) -> list[float | None]:
    """At each of `HORIZONS`, in units of the observation's own spread; None beyond the episode's length."""
    steps = min(HORIZONS[-1], episode.size)
    starts = torch.arange(0, episode.size - steps + 1, 5, device=episode.obs.device)
    predicted, true = open_loop(dynamics, episode, starts, steps)
    errors = ((predicted - true) / dynamics.world.domain.observed(dynamics.world.domain.obs.std)).square().mean((0, 2))
    return [errors[horizon - 1].item() if horizon <= steps else None for horizon in HORIZONS]
