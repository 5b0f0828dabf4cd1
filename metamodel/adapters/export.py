"""A policy in one task, for use without this package: as a plain module, and as an ONNX file."""

import logging
import warnings
from collections.abc import Callable
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from ..data.history import Layout
from ..errors import MetamodelError
from ..planners.checks import torch_defaults
from ..planners.policy import Policy
from ..storage import check_replaceable, write_bytes


class ExportedPolicy(nn.Module):
    """state [..., obs] and any goal [..., goal] -> action [..., action], from layers that `torch.export` can store."""

    obs_map: Tensor
    action_map: Tensor
    task: Tensor
    low: Tensor
    high: Tensor
    goal_bounds: Tensor  # [2, goal]

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        net, layers = policy.net, list[nn.Module]()
        for weight, bias in net.actor.layers(net.actor.flat):
            layers += [linear := nn.Linear(weight.shape[1], weight.shape[2], device="meta"), nn.ReLU()]
            linear.weight = nn.Parameter(weight[0].T.contiguous().clone(), requires_grad=False)
            linear.bias = nn.Parameter(bias[0, 0].clone(), requires_grad=False)
        self.actor = nn.Sequential(*layers[:-1])
        self.obs_scaler, self.action_scaler = deepcopy(net.obs_scaler), deepcopy(net.action_scaler)
        self.goal_scaler, self.goal_size = (
            deepcopy(net.goal_scaler),
            len(net.goal_scaler.mean) if net.goal_scaler else 0,
        )
        task = policy.tasks[0, 0, : policy.tasks.shape[-1] - self.goal_size]
        buffers = {"task": task, "low": policy.bounds[0], "high": policy.bounds[1]}
        buffers["goal_bounds"] = task.new_tensor([[-torch.inf], [torch.inf]]).repeat(1, self.goal_size)
        for name, maps, like in (
            ("obs", policy.obs_maps, net.obs_scaler),
            ("action", policy.action_maps, net.action_scaler),
        ):
            buffers[f"{name}_map"] = torch.ones_like(like.mean).diag() if maps is None else maps[0]
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.contiguous().clone())

    def forward(self, obs: Tensor, goal: Tensor | None = None) -> Tensor:
        if obs.shape[-1] != len(self.obs_map):
            raise MetamodelError(f"the policy takes states [..., {len(self.obs_map)}], as `dynamics.state` makes them")
        told = [self.task]
        if self.goal_scaler:
            if goal is None:
                raise MetamodelError("this policy follows a goal: call it as policy(state, goal)")
            told.append(self.goal_scaler.clipped(goal.clamp(*self.goal_bounds)))
        state = [self.obs_scaler.clipped(obs @ self.obs_map), *(each.expand(*obs.shape[:-1], -1) for each in told)]
        mode = self.actor(torch.cat(state, dim=-1))[..., : len(self.low)].tanh()
        return self.action_scaler.restore(mode @ self.action_map).clamp(self.low, self.high)


class _Controller(nn.Module):
    """One step of a loop. `past` is [history, obs + exogenous + action], oldest first.

    A missing reading is taken to be the one before; and where there is none, the logs' mean.
    """

    def __init__(self, policy: ExportedPolicy, layout: Layout) -> None:
        super().__init__()
        self.policy, self.layout = policy, layout

    def forward(
        self, obs: Tensor, exogenous: Tensor | None = None, goal: Tensor | None = None, past: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        readings, size = obs if exogenous is None else torch.cat([obs, exogenous]), self.layout.present
        if goal is not None and self.policy.goal_scaler:
            goal = _bridged(goal, self.policy.goal_scaler.mean)
        usual = torch.cat([self.policy.obs_scaler.mean[:size], self.policy.action_scaler.mean])
        if past is None:
            return (self.policy(_bridged(readings, usual[:size]), goal),)
        past = _bridged(past, usual)
        readings = _bridged(readings, past[-1, :size])
        action = self.policy(torch.cat([readings, past.flip(0).flatten()]), goal)
        return action, torch.cat([past[1:], torch.cat([readings, action])[None]])


def _bridged(values: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(values.isfinite(), values, otherwise)


@torch_defaults()
def export_onnx(learned_policy: Callable[[], ExportedPolicy], layout: Layout, path: Path) -> None:
    """The policy may take a while to learn, so what can be checked is checked first."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise MetamodelError("export needs the extra `onnx`: pip install onnx onnxscript")
    if not path.parent.is_dir() or path.is_dir():
        raise MetamodelError(f"cannot write {path}: it must be a file in a folder that exists")
    check_replaceable(path, "an ONNX policy", ".onnx")
    policy = learned_policy().cpu()
    shapes = {"obs": [layout.observed], "exogenous": [layout.exogenous], "goal": [policy.goal_size]}
    shapes["past"] = [layout.history, layout.frame]
    inputs = {name: torch.zeros(shape) for name, shape in shapes.items() if shape[0]}
    outputs = ["action", "next_past"] if layout.history else ["action"]
    log = logging.getLogger("torch.onnx")
    level = log.level
    try:
        log.setLevel(logging.ERROR)  # it remarks on each package that it could also export from
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Controller(policy, layout).eval(),
                (),
                kwargs=inputs,
                input_names=[*inputs],
                output_names=outputs,
                dynamo=True,
                verbose=False,
            )
    finally:
        log.setLevel(level)
    assert program
    model = program.model_proto
    for node in model.graph.node:  # its stack traces hold the user's paths
        del node.metadata_props[:]
    write_bytes(path, model.SerializeToString())
