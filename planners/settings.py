"""The planners' settings, and the package's error. No torch here, so that the command line starts fast."""

from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Annotated, Literal, get_args, get_type_hints

# The pair is the closed range a value must lie in.
Count = Annotated[int, (1, inf)]
Natural = Annotated[int, (0, inf)]
Weight = Annotated[float, (0, inf)]
Positive = Annotated[float, (1e-12, inf)]
Share = Annotated[float, (0, 1)]
Discount = Annotated[float, (0, 0.9999)]


class MetamodelError(ValueError):
    """A problem the user can mend. The command line prints its message without a traceback."""

    __module__ = "metamodel"  # where users find it; it is defined here because planners import nothing from there


@dataclass(frozen=True)
class LearnerSettings:
    width: Count = 128
    """Units in each of the two hidden layers of the actor and the critics."""
    batch: Count = 128
    learning_rate: Positive = 1e-3
    discount: Discount = 0.98
    target_rate: Share = 0.02
    """How far the target critics move towards the critics at each actor update."""
    entropy: float = -1.0
    """The policy entropy to aim for, for each action dimension."""
    cloning: Weight = 0.0
    """Weight of the behaviour regulariser, against values in units of the reward's spread."""


@dataclass(frozen=True)
class ImaginationSettings:
    """Of the policy's learning inside the model, offline and in a new task alike."""

    updates: Natural = 600
    """Offline, over imagined tasks. A round of `learn` has `adapt.dyna_updates`."""
    rollouts: Count = 240
    """Side by side, times the root of the number of motors."""
    horizon: Count = 16
    """The steps that an update takes, and that its gradient goes back through."""
    length: Count = 150
    """The steps that a rollout lasts, on average."""
    discount: Discount = 0.99
    noise: Weight = 0.2
    """The standard deviation of actions before their tanh."""
    learning_rate: Positive = 5e-3
    radius: Positive | Literal["auto"] = "auto"
    """The one setting of pessimism. A step is trusted while the members disagree by less than so many times what is
    usual on the logs. With `auto`, validation picks it, and in a new task real returns move it."""

    def rollouts_for(self, motors: int) -> int:
        """More motors take more imagined steps, and those cost less in wider updates than in more of them."""
        return round(self.rollouts * motors**0.5)


@dataclass(frozen=True)
class GradientSettings:
    horizon: Count = 24
    """Steps; a model with history plans at least twice as far as it looks back."""
    moves: Count = 8
    """Stretches of a plan, each with one action. They grow longer towards its end."""
    iterations: Count = 3
    """Newton steps in each decision."""
    steadiness: Weight = 0.25
    """The cost of changing an action, beside the reward's own curvature or slope. It stands for the model's errors."""


@dataclass(frozen=True)
class SearchSettings:
    optimiser: Literal["cem", "mppi"] = "cem"
    horizon: Count = 12
    plans: Annotated[int, (2, inf)] = 128
    """Action sequences scored in each iteration."""
    iterations: Count = 3
    particles: Natural = 0
    """Sampled trajectories for each plan, each in one ensemble member; 0 follows the ensemble's mean."""
    elite_share: Share = 0.1
    """CEM: the share of plans that the next distribution is fitted to."""
    temperature: Positive = 0.5
    """MPPI: the softmax temperature, in standard deviations of the scores."""
    noise: Positive = 0.4
    """Initial standard deviation of actions, as a share of half their range."""

    def check(self) -> None:
        """For settings made in Python; a run's are checked as its config is read."""
        if self.optimiser not in ("cem", "mppi"):
            raise MetamodelError(f"optimiser must be cem or mppi, not {self.optimiser!r}")
        for name, hint in list(get_type_hints(SearchSettings, include_extras=True).items())[1:]:
            value, (kind, (low, high)) = getattr(self, name), get_args(hint)
            if not (isinstance(value, Integral if kind is int else Real) and low <= float(value) <= min(high, 1e30)):
                raise MetamodelError(f"{name} must be of type {kind.__name__}, from {low:g} to {high:g}, not {value!r}")
