"""What is believed of a task, and how unlike the training tasks it is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .residual import Residual

MIN_DISTANCE = 0.1  # training tasks are a sample: the range reaches a little beyond their hull
MIN_FAULT = 0.3
MARGIN = 1.1  # on the most that any in-range task showed


class OutOfDepthWarning(UserWarning):
    """The context is unlike the tasks that the model was validated on."""


class Novelty(NamedTuple):
    score: float
    """Above 1, the task is unlike those the model was validated on."""
    distance: float
    """From the training tasks' convex hull, in units of their spread."""
    misfit: float
    """The model's mean error on the context with z alone, in its own predicted standard deviations."""

    @property
    def out_of_depth(self) -> bool:
        return self.score > 1


class TaskEstimate(NamedTuple):
    """The task, the motors and the residual are those of the task's image under `symmetry`."""

    task: Tensor  # [size] in the task space
    motors: Tensor  # [action, action] from commands to the actions that the model knows
    unmirrored: Tensor  # [size] the task as it is seen through no symmetry
    residual: Residual | None = None
    symmetry: int = 0
    """The one through which the task is best known; 0 is none."""
    rows: int = 0
    """Of the context."""
    novelty: Novelty = Novelty(0, 0, 0)
    fault: float = 0.0
    """The motor map's largest departure from the identity."""
    explained: bool = False
    """Whether the misfit that is left, on blocks of the context that the residual did not see, is familiar.
    With no context, nothing has been explained."""

    @staticmethod
    def of(task: Tensor, action_size: int) -> "TaskEstimate":
        return TaskEstimate(task, torch.eye(action_size).to(task), task)

    def warning(self) -> OutOfDepthWarning:
        verdict = "explains the context" if self.explained else "still does not explain the context"
        return OutOfDepthWarning(
            f"this task is unlike the training tasks (novelty {self.novelty.score:.1f}, familiar up to 1); "
            f"the corrected model {verdict}"
        )


class Thresholds(NamedTuple):
    """What in-range tasks seldom exceed."""

    distance: float = MIN_DISTANCE
    misfit: float = 1.0
    fault: float = 0.4

    @staticmethod
    def of(in_range: Sequence[TaskEstimate]) -> "Thresholds":
        signs = [(each.novelty.distance, each.novelty.misfit, each.fault) for each in in_range]
        most = MARGIN * np.quantile(signs, 0.95, axis=0)
        return Thresholds(*np.maximum(most, (MIN_DISTANCE, 1.0, MIN_FAULT)).tolist())

    def judge(self, distance: float, misfit: float, fault: float = 0.0) -> Novelty:
        return Novelty(max(distance / self.distance, misfit / self.misfit, fault / self.fault), distance, misfit)
