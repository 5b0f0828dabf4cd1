"""Going on from a finished run: its settings, its model, and the episodes that it stored to rehearse on."""

from dataclasses import asdict
from pathlib import Path

from ..config import Config
from ..config_files import Table
from ..data.history import Layout
from ..data.logs import Logs
from ..errors import MetamodelError
from ..meta_model import MetaModel
from ..methods.model_free import load_trained
from ..train.model import GOING_ON

INHERITED = ("method", "objective", "columns", "model", "policy", "imagination", "adapt", "mpc", "guided", "gradient")
FIXED = (
    "skip",
    "structure",
    "history",
    "members",
    "width",
    "depth",
    "z_size",
    "encoder_width",
    "symmetries",
    "precision",
)


def load_model(folder: Path, purpose: str) -> MetaModel:
    if not isinstance(model := load_trained(folder), MetaModel):
        raise MetamodelError(f"{folder} is model-free, so it has no model to {purpose}")
    return model


def inherited_settings(folder: Path) -> Table:
    config = load_model(folder, "go on from").config
    settings = {key: value for key, value in asdict(config).items() if key in INHERITED}
    if not config.start:  # or a chain of runs would dwindle
        settings["model"]["updates"] = max(1, round(GOING_ON * config.model.updates))
    return settings


def starting_model(config: Config, folder: Path) -> MetaModel:
    """The model that the run in `folder` is to go on from."""
    if Path(config.start) == folder.resolve():
        raise MetamodelError(f"--from leaves {folder} as it is; choose another --out")
    model = load_model(Path(config.start), "go on from")
    changed = [f"model.{name}" for name in FIXED if getattr(config.model, name) != getattr(model.config.model, name)]
    changed += [name for name in ("method", "model_free") if getattr(config, name) != getattr(model.config, name)]
    if changed:
        raise MetamodelError(f"{changed[0]} cannot differ from that of {config.start}, which this run goes on from")
    return model


def check_fits(model: MetaModel, source: str, layout: Layout, has_rewards: bool | None = None) -> None:
    domain = model.world.domain
    if (widths := layout[:2]) != (wanted := domain.layout[:2]):
        raise MetamodelError(f"{source} has observations and actions {widths} wide, and the model's are {wanted}")
    if layout.exogenous != domain.layout.exogenous:
        raise MetamodelError(
            f"{source} has {layout.exogenous} exogenous inputs, and the model {domain.layout.exogenous}"
        )
    if has_rewards not in (None, domain.has_rewards):
        ours, theirs = ("has", "without") if has_rewards else ("has no", "with")
        raise MetamodelError(f"{source} {ours} rewards, and the model was trained {theirs} them; train afresh")


def with_rehearsal(logs: Logs, model: MetaModel) -> Logs:
    """The new tasks come first. Each old one follows with its stored episodes, so that it is not forgotten."""
    return logs.with_tasks([*logs.tasks(), *model.memory.tasks()])
