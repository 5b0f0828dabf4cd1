"""The models that ship in the package, which stand for a run wherever one is only read."""

from importlib.resources import files
from pathlib import Path

FOLDER = Path(str(files("metamodel.configs") / "pretrained"))


def pretrained_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.safetensors"))


def pretrained(name: str) -> Path | None:
    """The file of the model of that name, unless a run here has the name."""
    is_shipped = name in pretrained_names() and not Path(name, "config.toml").exists()
    return FOLDER / f"{name}.safetensors" if is_shipped else None
