"""The logs' linear model, and how far the logs leave it open: Bayesian regression of the change of state on the inputs.

It is where the ensemble starts, what it falls back to, and how it knows of a command that the logs never varied.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.logs import Logs
from .domain import SAMPLE, SAMPLED_NUMBERS, Domain

PRIOR = 5.0  # the standard deviation of a standardised weight, before any data
UNEXCITED = 0.01  # a variance, in squared half ranges
DRAWS, STEPS = 32, 20  # of the step tests that show whether a command is known. They last for the history besides


class LinearModel(NamedTuple):
    weights: Tensor  # [inputs + 1, obs]
    axes: Tensor  # [inputs + 1, inputs] along which the doubts about the weights are independent
    doubts: Tensor  # [inputs, obs] their standard deviations
    noise: Tensor  # [obs] the variance of a step's error
    excitation: Tensor  # [inputs] the variance of each that the others do not explain

    @staticmethod
    def of(domain: Domain, logs: Logs) -> "LinearModel":
        """Each task has an offset of its own, so that differences between tasks do not pass for effects."""
        numbers = torch.arange(
            0,
            logs.data.size,
            -(-logs.data.size // min(SAMPLE, SAMPLED_NUMBERS // domain.obs_size)),
            device=logs.offsets.device,
        )
        rows, tasks = logs.data.rows(numbers), logs.task_of(numbers)
        change = domain.target(rows.next_obs - rows.obs) * domain.moving
        both = torch.cat([domain.inputs(rows.obs, rows.action), change], dim=1).double()
        sums = both.new_zeros(logs.task_count, both.shape[1]).index_add(0, tasks, both)
        widths = [both.shape[1] - change.shape[1], change.shape[1]]
        x, y = (both - sums[tasks] / tasks.bincount()[tasks, None]).split(widths, dim=1)
        strengths, axes = torch.linalg.eigh(x.T @ x)
        strengths, moments, noise = strengths.clamp(min=0)[:, None], axes.T @ (x.T @ y), y.new_ones(y.shape[1])
        for _ in range(3):  # the ridge follows from the noise, and the noise from the fit
            ridged = strengths + noise / PRIOR**2
            slopes = axes @ (moments / ridged)
            noise = (y - x @ slopes).square().mean(0) + 1e-8
        doubts = (noise / (strengths * logs.data.size / len(x) + noise / PRIOR**2)).sqrt()
        excitation = 1 / (len(x) * axes.square() @ (1 / (strengths[:, 0] + 1e-6)))
        centre, mean = both.mean(0, keepdim=True).split(widths, dim=1)
        weights, axes = torch.cat([slopes, mean - centre @ slopes]), torch.cat([axes, -centre @ axes])
        return LinearModel(weights.float(), axes.float(), doubts.float(), noise.float(), excitation.float())

    def guesses(self, count: int) -> Tensor:
        """[count, inputs + 1, obs] ways in which the weights may be wrong. Their mean is 0."""
        draws = torch.randn(count, *self.doubts.shape, generator=torch.Generator().manual_seed(0)).to(self.doubts)
        draws = draws - draws.mean(0)
        return self.axes @ (self.doubts * draws / draws.square().mean(0).sqrt())

    def unknown_commands(self, domain: Domain) -> list[int]:
        """Those that hardly vary by themselves, and whose step response is in doubt by half its size and by a quarter
        of the readings' spread."""
        weights = self.weights + F.pad(self.guesses(DRAWS), (0, 0, 0, 0, 1, 0))
        steps = F.pad(torch.diag(domain.action_high - domain.action_low) / 2, (0, 0, 1, 0))
        action, path = (domain.action.mean + steps).expand(len(weights), -1, -1), []
        state = domain.layout.at_rest(domain.obs.mean[: domain.layout.present], domain.action.mean)
        state = state.expand(*action.shape[:-1], -1)
        for _ in range(STEPS + domain.layout.history):
            state = domain.advance(state, action, F.pad(domain.inputs(state, action), (0, 1), value=1.0) @ weights)
            path.append(domain.observed((state[:, 1:] - state[:, :1]) / domain.obs.std))
        responses = torch.stack(path, dim=2)  # [draws + 1, action, steps, obs]
        sizes = torch.cat([responses[:1], responses[1:] - responses[:1]]).square().mean((2, 3)).sqrt()
        is_in_doubt = sizes[1:].median(0).values > (sizes[0] / 2).clamp(min=0.25)
        return (is_in_doubt & (self.excitation[domain.obs_size :] < UNEXCITED)).nonzero()[:, 0].tolist()


def unexcited(unknown: Sequence[int], names: Sequence[str], history: int) -> str:
    commands = [names[index] if names else f"action[{index}]" for index in unknown]
    return (
        f"the logs cannot show what {', '.join(commands)} does: it hardly moves, or only as the readings or other "
        "commands do, as under feedback at one set point. No agent can control from them. Run a step test: add random "
        f"steps to each command by itself, or to the set point, for {10 * (STEPS + history)} rows or more. Then train "
        "on those too, or give them as the context"
    )
