"""The behaviour policies and oracles that ship in the package. `make experts` trains them."""

from importlib.resources import files
from pathlib import Path

import numpy as np

from ..config import Config
from ..storage import Tensors, nested, read_tensors, section
from .benchmark import Benchmark

WIDTH = 128
CHECKPOINTS = 10  # of a behaviour policy, from untrained to expert
ORACLE_CHECKPOINTS = 4  # the last ones, of which an oracle takes the best for each task


def expert_path(env: str, within: str) -> Path:
    """`within` is `train`, `paper` for that split's training range, or a test range."""
    return Path(str(files("metamodel.configs") / "experts")) / f"{env}-{within}.safetensors"


def family_files(env: str) -> list[Path]:
    pattern = expert_path(env, "*")
    return sorted(pattern.parent.glob(pattern.name))


def behaviour_path(config: Config) -> Path:
    own = expert_path(config.env, config.split)
    return own if config.split == "paper" and own.exists() else expert_path(config.env, "train")


def oracle_path(config: Config, benchmark: Benchmark, name: str) -> Path | None:
    """None unless the test set `name` comes from a range that the family itself defines."""
    if name == "iid":
        return behaviour_path(config)
    shipped = benchmark.family.splits[config.split].test_ranges.get(name)
    return expert_path(config.env, name) if shipped == benchmark.split.test_ranges[name] else None


def read_checkpoints(path: Path, count: int, consecutive: bool = False) -> Tensors:
    """`count` checkpoints that end with the last, which alone has its critics. Evenly spaced, if not `consecutive`."""
    tensors, metadata = read_tensors(path, "policies", "Install metamodel again")
    last = metadata["checkpoints"] - 1
    chosen = np.linspace(last, last + 1 - count if consecutive else 0, count).round().astype(int)[::-1]
    return {
        name: tensor.to(copy=True).float()
        for place, index in enumerate(chosen)
        for name, tensor in nested(f"checkpoint.{place}", section(f"checkpoint.{index}", tensors)).items()
    }
