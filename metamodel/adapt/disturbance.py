"""Offset-free control (Pannocchia and Rawlings, 2003): the model's recent error is taken to last, and is added to every
step of a plan. At rest, the model then predicts rest, whatever pushes the system and whatever the model has wrong."""

import torch
from torch import Tensor

from ..model.dynamics import TaskDynamics

WINDOW = 60  # steps
MEMORIES = (4.0, 10.0, 30.0)  # steps, of means of the errors: a quick one is also a noisy one
LARGEST = 5.0  # usual changes: one wild reading must not pass for a disturbance
CLEAR = 2.0  # standard errors by which a quicker mean must differ from the slower ones to move the estimate


def disturbance(dynamics: TaskDynamics, trail: Tensor) -> Tensor:
    """[observed] in the observation's units, from the latest transitions [steps, state + action + next state]."""
    obs, action, next_obs = trail.split([dynamics.obs_size, dynamics.action_size, dynamics.obs_size], dim=1)
    domain = dynamics.world.domain
    errors = domain.observed(next_obs - dynamics.expected(obs, action))
    errors = errors.clamp(-LARGEST * domain.change.std, LARGEST * domain.change.std)
    ages = torch.arange(len(trail) - 1, -1, -1, device=errors.device)
    noise = errors.diff(dim=0).abs().median(0).values if len(trail) > 3 else errors.abs().amax(0)
    estimate = torch.zeros_like(errors[0])
    for memory in reversed(MEMORIES):
        weights = (-ages / memory).softmax(0)
        gap, standard_error = weights @ errors - estimate, noise * weights.norm()
        if memory == MEMORIES[-1]:
            estimate = gap * min(1.0, len(trail) / memory)
        else:
            estimate = estimate + gap.sign() * (gap.abs() - CLEAR * standard_error).relu()
    return estimate
