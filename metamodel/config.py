"""Every setting of a run, each explained where it is declared. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from .errors import MetamodelError
from .planners.settings import (
    Count,
    GradientSettings,
    ImaginationSettings,
    LearnerSettings,
    Natural,
    Positive,
    SearchSettings,
    Share,
    Weight,
)

Planner = Literal["policy", "mpc", "guided", "gradient"]
Preset = Literal["smoke", "quick", "default", "paper"]
Quality = Literal["all", "random", "medium", "expert", "mixed"]
Column = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]  # or its number
Names = Annotated[tuple[Column, ...], BeforeValidator(lambda names: names if type(names) is tuple else (names,))]
Planners = Annotated[tuple[Planner, ...], Field(min_length=1), AfterValidator(lambda each: tuple(dict.fromkeys(each)))]


def _as_intervals(ends: object) -> object:
    """`[low, high]` stands for `[[low, high]]`."""
    if not (type(ends) is tuple and ends):
        raise ValueError("[low, high] or a list of such intervals")
    return ends if all(type(each) is tuple for each in ends) else (ends,)


Ranges = dict[str, Annotated[tuple[tuple[float, ...], ...], BeforeValidator(_as_intervals)]]

# The methods that act through something other than the actor-critic. They never have a model.
BACKBONES = dict.fromkeys(("unicorn-ss-dt", "unicorn-sup-dt", "focal-dt", "prompt-dt"), "transformer") | {
    "macaw": "macaw"
}


@dataclass(frozen=True)
class TaskSettings:
    seed: Natural = 0
    """Seeds the task draws. The run's own seed leaves them alone, so runs share their data."""
    train_count: Annotated[int, (2, 10_000)] = 20
    test_count: Annotated[int, (2, 10_000)] = 20
    """In-range test tasks, and as many from each test range."""
    validation_count: Annotated[int, (2, 10_000)] = 10
    """In-range tasks on which the default planner is chosen and the warning is calibrated. Without an environment,
    four held-out stretches of the logs stand in for each."""
    train: Ranges = field(default_factory=dict)
    """Training intervals for each parameter, laid over the split's."""
    ood: Ranges = field(default_factory=dict)
    """OOD intervals for each parameter, in place of the split's."""
    further: dict[str, Ranges | tuple[Ranges, ...]] = field(default_factory=dict)
    """More test ranges by name, each written like `ood`, or as a list of alternatives that move all they name."""
    move_all: bool = False
    """An OOD task moves every parameter in `ood`, instead of one."""
    tied: bool = False
    """All numbers of a parameter share one draw."""


@dataclass(frozen=True)
class ColumnSettings:
    """Which column of a table is which: names or glob patterns, whatever their case or spacing, or numbers from 1."""

    obs: Names = ()
    action: Names = ()
    exogenous: Names = ()
    """Measured, but neither set nor predicted."""
    task: Column = ""
    """If absent, each file is a task."""
    episode: Column = ""
    reward: Column = ""
    terminated: Column = ""
    time: Column = ""
    """A gap in it ends an episode."""


@dataclass(frozen=True)
class CollectSettings:
    policies: Literal["shipped", "trained"] = "shipped"
    """Roll out the behaviour policies in the package, or train a SAC on the training tasks and log its replay.
    It becomes `trained` where none ship for the training range, or if only settings of that SAC are given."""
    seed: Natural = 0
    steps: Count = 600_000
    """Simulator steps over all training tasks. All of them are logged."""
    oracle_steps: Count = 120_000
    """Where no oracle ships: further steps of the behaviour policy's learner on the in-range test tasks."""
    ood_oracle_steps: Count = 120_000
    """The same for the tasks of each test range."""
    checkpoints: Count = 10
    steps_per_update: Count = 8
    start_entropy: float = 0.3
    """The entropy aimed for falls from this to the learner's own, which keeps an early gait from settling in."""
    lookahead: Count = 2
    """Steps in the critics' multi-step returns."""
    learner: LearnerSettings = field(default_factory=LearnerSettings)


@dataclass(frozen=True)
class ModelSettings:
    structure: Literal["learned", "concatenated"] = "learned"
    """Find from the logs how the task enters reward and dynamics, or feed z to both as the paper does."""
    history: Annotated[int, (0, 1000)] | Literal["auto"] = "auto"
    """The past steps of observations, actions and exogenous inputs that the model, the encoder and the policy see.
    `auto` picks them by held-out error. It is 0 in the families that ship, and with no model."""
    probe_updates: Count = 1000
    """Updates of each small model that is trained to find the history and the structure."""
    updates: Count = 5000
    members: Annotated[int, (2, inf)] = 3
    width: Count = 128
    depth: Count = 4
    skip: bool = True
    """The last layer sees the inputs too, and starts as a linear model of the logs. With history it always does."""
    z_size: Count = 16
    encoder_width: Count = 64
    signed_reward: bool = False
    """The encoder sees the reward about 0 and not about its mean, and as large as all its other inputs together. It
    then leans less on behaviour. On in model-free runs, where no fit follows to put z right."""
    tasks_per_batch: Annotated[int, (2, inf)] = 16
    rows_per_task: Count = 32
    """Transitions of each task that each member predicts in an update."""
    context_rows: Count = 64
    optimiser: Literal["soap", "adam"] = "soap"
    """For the dynamics ensemble."""
    learning_rate: Positive = 8e-3
    weight_decay: Weight = 0.02
    focal_weight: Weight = 0.05
    """w in UNICORN-SS; at 0 the objective is reconstruction alone."""
    refine: bool = True
    """Where the physics vary over more than `z_size` tasks, each one's z learns on from where the encoder put it."""
    held_out: Annotated[float, (0.001, 0.5)] = 0.05
    """The share of each task's log that is kept from the model to validate it."""
    symmetries: bool = True
    """Use the symmetries that the family declares."""
    precision: Literal["auto", "float32"] = "auto"
    """`auto` runs the ensemble, and trains a transformer, in bfloat16 where the hardware has it natively."""


@dataclass(frozen=True)
class PolicySettings:
    updates: Count = 8000
    """On the logs: cloning their best episodes, as a start for `imagination`; or, with no model, all its learning."""
    best_share: Annotated[float, (0.001, 1)] = 0.1
    """The share of a task's episodes, by return, whose actions the policy is held to."""
    imagined_share: Annotated[float, (0, 0.95)] = 0.75
    """The share of the tasks that it then learns in that are imagined; the rest are training tasks."""
    z_noise: Weight = 0.2
    """The paper's Gaussian noise on the task vector, in units of the training tasks' spread."""
    extrapolation: Weight = 2.0
    """Imagined tasks lie between training tasks and up to this far beyond, in the same units; 0 is noise alone."""
    fault_share: Share = 0.5
    """The share of imagined tasks in which motors are weak, dead, reversed or coupled."""
    regulariser: Literal["cloning", "brac"] = "cloning"
    """With no model: squared distance from the logged actions, weighted by `learner.cloning`; or the paper's KL."""
    kl_weight: Weight = 0.2
    learner: LearnerSettings = field(default_factory=lambda: LearnerSettings(cloning=1.0))
    """SAC's, where there is no model. `width` holds for every policy."""


@dataclass(frozen=True)
class ObjectiveSettings:
    """Every objective takes its sizes, its batches and its number of updates from `model`."""

    club_weight: Weight = 10.0
    """CSRO's lambda."""
    random_steps: Natural = 10
    """CSRO's agent takes this many random actions before any other, when it gathers its own context."""
    negatives: Literal["generated", "noise"] = "generated"
    """CORRO's negatives come from a conditional VAE, or from noise on the reward."""
    negative_count: Count = 16
    reward_noise: Positive = 0.5
    """In units of the reward's spread."""
    temperature: Positive = 0.1


@dataclass(frozen=True)
class TransformerSettings:
    updates: Count = 6000
    layers: Count = 3
    width: Count = 64
    history: Count = 20
    prompt: Count = 5
    batch: Count = 24
    """Windows of `history` steps."""
    learning_rate: Positive = 2e-3


@dataclass(frozen=True)
class MacawSettings:
    updates: Count = 5000
    width: Count = 64
    latent: Count = 100
    tasks_per_batch: Count = 8
    rows_per_task: Count = 96
    inner_rate: Positive = 0.1
    """Where the learned inner rates start."""
    temperature: Positive = 0.5
    """Of the advantage weights, in units of the returns' spread."""
    learning_rate: Positive = 2e-3


@dataclass(frozen=True)
class AdaptSettings:
    fit: bool = True
    """Fit the task vector to the context through the frozen model."""
    prior: Weight = 1.0
    """How strongly that fit is pulled towards the training tasks."""
    doubt: Weight = 1.0
    """With no context, the members' guesses of the task differ by so many times the training tasks' spread."""
    correct: bool = True
    """Correct the ensemble beyond the task vector, with a motor map and a residual."""
    mirror: bool = True
    """Act through one of the family's symmetries, if that makes an unfamiliar task a familiar one."""
    changes: bool = True
    """An agent that observes looks out for a change of task, and then sets aside what came before."""
    dyna_updates: Natural = 150
    """Of the policy inside the model, in a round of `learn`; 0 turns all of `learn` off."""
    tuning: Weight = 2.0
    """Updates of the ensemble in such a round, for each of those; 0 turns fine-tuning off."""
    memory_rows: Count = 40_000
    """Logged rows, in whole episodes, that are stored with the model to rehearse and to start rollouts from."""


@dataclass(frozen=True)
class EvaluationSettings:
    planners: Planners = ("policy", "guided")
    repeats: Count = 1
    """Scored episodes in each task."""
    controls: bool = True
    """Also score the default planner with no context, and with another task's."""
    few_shot: bool = True
    """Also score an agent that is given no context on the OOD tasks (the in-range ones if there are none)."""
    episodes: Natural = 0
    """Real episodes which that agent then learns from."""
    curve_tasks: Natural = 0
    """The number of tasks in which it does so; 0 is all."""
    sweep_points: Annotated[int, (0, 1000)] = 7
    """About how many values of each parameter the report's sweep tries; 0 leaves it out."""


@dataclass(frozen=True)
class Config:
    env: str = ""
    data: str = ""
    data_fingerprint: str = ""
    """Set by the run, so that it never resumes on data that has changed."""
    asked: Names = field(default=(), compare=False, repr=False)
    """Set by the run: the settings that were given, as against defaults. A resumed run must be given the same."""
    start: str = ""
    """The run that this one goes on from."""
    level_off: bool = True
    """The collector and the model stop short of their budgets once they no longer improve."""
    split: str = "ood"
    method: str = "unicorn-ss"
    model_free: bool = False
    quality: Quality = "all"
    preset: Preset = "default"
    seed: Natural = 0
    threads: Annotated[int, (1, 1024)] = 1
    """Torch threads for learning. Results repeat exactly only at the same number."""
    columns: ColumnSettings = field(default_factory=ColumnSettings)
    tasks: TaskSettings = field(default_factory=TaskSettings)
    collect: CollectSettings = field(default_factory=CollectSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    policy: PolicySettings = field(default_factory=PolicySettings)
    imagination: ImaginationSettings = field(default_factory=ImaginationSettings)
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    transformer: TransformerSettings = field(default_factory=TransformerSettings)
    macaw: MacawSettings = field(default_factory=MacawSettings)
    adapt: AdaptSettings = field(default_factory=AdaptSettings)
    mpc: SearchSettings = field(default_factory=SearchSettings)
    guided: SearchSettings = field(
        default_factory=lambda: SearchSettings(
            "mppi", 4, plans=24, iterations=1, particles=0, temperature=0.35, noise=0.15
        )
    )
    gradient: GradientSettings = field(default_factory=GradientSettings)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)


def check_planners(config: Config, planners: Sequence[str]) -> None:
    for planner in planners:
        if not isinstance(planner, str) or planner not in get_args(Planner):
            raise MetamodelError(f"unknown planner {planner!r}; choose from {', '.join(get_args(Planner))}")
        if config.model_free and planner != "policy":
            raise MetamodelError(
                f"the {planner} planner searches in a model, and this run of {config.method} is model-free"
            )
