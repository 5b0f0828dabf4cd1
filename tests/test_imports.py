"""What importing the package does, and which of its parts may import which."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
from doc_blocks import ROOT

# A part may import those on later lines.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"commands"},
    {"api", "study", "flags"},
    {"report"},
    {"run"},
    {"eval"},
    {"train"},
    {"collect", "methods"},
    {"meta_model"},
    {"adapt"},
    {"adapters", "checkpoint"},
    {"model"},
    {"data", "workers"},
]
LIBRARIES = {"mbrl", "pytorch_mppi", "stable_baselines3", "torchrl"}

LOAD = """
import os, random, sys
import numpy as np
import torch

def settings():
    return {
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        "determinism": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic),
        "kernels": (torch.backends.mkldnn.enabled, torch.backends.cudnn.benchmark),
        "precision": (torch.get_float32_matmul_precision(), (torch.tensor(1e-39) * 1).item()),
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "environment": dict(os.environ),
    }

torch.set_num_threads(3)  # a number that nobody would set it back to
before = settings()
import metamodel
metamodel.load(sys.argv[1])
print("changed:", [name for name, value in settings().items() if value != before[name]])
print("imported:", [name for name in sys.argv[2:] if name in sys.modules])
"""


def imports_of(folder, package):
    """(module, what it imports) by absolute names, wherever in the module the import is written."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        parts = [package, *path.relative_to(ROOT / folder).with_suffix("").parts]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((".".join(parts), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                yield from ((".".join(parts), f"{source}.{alias.name}") for alias in node.names)


def part_of(name):
    return name.split(".")[1]


def links(folder="metamodel", package="metamodel"):
    """(part, other part, module) for each import that leaves one of the package's parts for another."""
    found = [(module, name) for module, name in imports_of(folder, package) if name.startswith("metamodel.")]
    assert found
    return {(part_of(module), part_of(name), module) for module, name in found if part_of(module) != part_of(name)}


@pytest.mark.parametrize("part", ["planners", "envs"])
def test_planners_and_families_stand_alone(part):
    assert links(part, f"metamodel.{part}") == set()


def test_imports_go_one_way():
    # Parts that are in no layer, such as settings and storage, lie below them all.
    depth = {part: index for index, layer in enumerate(LAYERS) for part in layer} | {"__init__": -1}
    upward = {
        (module, target)
        for part, target, module in links()
        if target in depth and depth[target] <= depth.get(part, len(LAYERS))
    }
    assert upward == set()


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    places = {"metamodel": "metamodel", "planners": "metamodel.planners", "envs": "metamodel.envs"}
    pairs = [pair for folder, package in places.items() for pair in imports_of(folder, package)]
    graph = {module.removesuffix(".__init__"): set() for module, _ in pairs}
    for module, name in pairs:
        graph[module.removesuffix(".__init__")] |= {name} & graph.keys() or {name.rpartition(".")[0]} & graph.keys()
    assert "metamodel.commands" in graph["metamodel.cli"]
    TopologicalSorter(graph).prepare()  # raises CycleError


def test_the_folders_beside_the_package_are_real_and_linked_into_it():
    for name in ("planners", "envs", "configs"):
        assert not (ROOT / name).is_symlink() and (ROOT / "metamodel" / name).readlink() == Path("..", name)


def test_train_stays_the_function_once_the_folder_of_that_name_is_imported():
    script = "import metamodel.train.stages; from metamodel import train; print(train is metamodel.api.train)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True\n"


def test_only_its_adapter_imports_a_library_and_nothing_imports_that_adapter():
    imported = [*imports_of("metamodel", "metamodel")]
    assert not [name for _, name in imported if name.startswith("metamodel.") and LIBRARIES & {*name.split(".")}]
    users = {(module, name.partition(".")[0]) for module, name in imported}
    assert {pair for pair in users if pair[1] in LIBRARIES} == {(f"metamodel.adapters.{x}", x) for x in LIBRARIES}


def test_loading_a_model_leaves_the_process_as_it_was(point_run):
    unwanted = ["ray", "mujoco", "matplotlib", *LIBRARIES]
    done = subprocess.run([sys.executable, "-c", LOAD, point_run, *unwanted], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "changed: []\nimported: []\n"), done.stderr


def test_a_control_loop_waits_for_no_import():
    program = """if True:
        import sys, metamodel
        agent, obs = metamodel.load("pendulum").agent(), [1.0, 0.0, 0.0]
        before = {*sys.modules}
        for _ in range(20):
            agent.observe(obs, agent.act(obs), 0.0, obs)
        assert not {name.split(".")[0] for name in sys.modules} - before
    """
    subprocess.run([sys.executable, "-c", program], check=True)
