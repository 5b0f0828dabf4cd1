"""`metamodel.load`, `metamodel.load_agent` and `metamodel.train`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike

from .adapt.agent import AdaptiveAgent
from .adapt.objective import objective_of
from .adapt.trained import TrainedModel
from .checkpoint import model_fields, unpacked
from .errors import MetamodelError
from .methods.model_free import Trained, load_trained
from .model.reward import Reward
from .planners.checks import torch_defaults, usable_device
from .run.pretrained import pretrained
from .storage import blaming_contents, checked_path, read_tensors


@torch_defaults()
def load(path: str | os.PathLike, device: torch.device | str = "cpu") -> Trained:
    """The model of a finished run, or the one that ships for `cheetah_crippled`, `cheetah_mass`, `hopper_param` or
    `pendulum`."""
    shipped = pretrained(path) if isinstance(path, str) else None
    return load_trained(shipped or checked_path("path", path), usable_device(device))


@torch_defaults()
def load_agent(
    path: str | os.PathLike, reward: Reward | None = None, device: torch.device | str = "cpu"
) -> AdaptiveAgent:
    """The agent that `agent.save` stored, exactly where it was. Give `reward` if it had one of its own."""
    file, place = checked_path("path", path), usable_device(device)
    tensors, facts = read_tensors(file, "an agent")
    with blaming_contents(file):
        model = TrainedModel(**model_fields(tensors, facts, place))
        state = unpacked(facts["agent"], {name: tensor.to(place) for name, tensor in tensors.items()})
        had_own_reward, limits = state["has_own_reward"], dict(state["limits"])
    if had_own_reward and reward is None:
        raise MetamodelError(f"the agent in {file} had a reward of its own: pass the same function as reward=")
    if reward is not None and not had_own_reward:
        raise MetamodelError(f"the agent in {file} acted for the learned reward: leave `reward` out")
    objective = objective_of(model, reward, limits)
    with blaming_contents(file):
        return AdaptiveAgent.restored(model, state, objective)


@torch_defaults()
def train(
    out: str | os.PathLike,
    *,
    data: str | os.PathLike | Sequence[Mapping[str, ArrayLike]] | Any = None,
    start: str | os.PathLike | None = None,
    workers: int = 0,
    ray_address: str | None = None,
    device: str = "cpu",
    allow_pickle: bool = False,
    quiet: bool = False,
    tensorboard: bool = False,
    callback: Callable[[str, dict[str, Any]], object] | None = None,
    **settings: Any,
) -> Trained:
    """`metamodel train` from Python. `data` is a path, a data frame, or for each task a mapping of arrays or a frame.

    `start` is a finished run to fine-tune, as `--from` is. `settings` are those of a config file, with a dict for a
    section: `env="point_goal", model={"updates": 500}`, or `columns={"obs": [...], "action": [...]}` for tables.
    `callback(stage, metrics)` is called with each new line of `metrics.jsonl`.
    """
    from .report.page import report_on
    from .run import pipeline
    from .run.resources import Resources
    from .run.sources import FROM_PYTHON, run_config

    if not (callback is None or callable(callback)):
        raise MetamodelError(f"callback must be a function of (stage, metrics), not {callback!r}")
    arrays = None if isinstance(data, str | os.PathLike) else data
    source = {} if data is None else {"data": FROM_PYTHON if arrays is not None else str(checked_path("data", data))}
    source |= {} if start in (None, "") else {"start": str(checked_path("start", start))}
    folder = checked_path("out", out)
    resources = Resources(workers, ray_address, device, quiet, tensorboard=tensorboard, callback=callback)
    pipeline.train(run_config(settings, source), folder, resources, arrays, allow_pickle)
    report_on(folder)
    return load(folder, device)
