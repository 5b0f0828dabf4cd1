"""A run folder: one writer at a time, one config for ever, and what an interrupted run needs to go on."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from ..config import Config
from ..config_files import config_text, differences, overlay, read_table, setting, with_setting
from ..errors import MetamodelError
from ..progress import Progress
from ..storage import Tensors, read_metrics, read_tensors, sole_writer, write_metrics, write_tensors, write_text
from ..train.rounds import Checkpoint, History
from ..train.stages import DEPENDS_ON, stage_key

Listener = Callable[[str, dict[str, Any]], object]  # (stage, metrics)
METRICS_FILE = "metrics.jsonl"
IDENTITY = ("env", "data", "start", "split", "method", "model_free", "quality", "preset", "seed")  # asked for or not


class Run:
    """Runs that are given the same folder of `stages` reuse each other's finished stages of learning."""

    def __init__(self, folder: Path, config: Config, quiet: bool, stages: Path | None = None) -> None:
        self.folder, self.config, self.unfinished, self.stages = folder, config, folder / "unfinished", stages
        self.progress = Progress(folder / "log.txt", quiet)
        self._metrics: dict[str, History] = {
            stage: list(some) for stage, some in groupby(read_metrics(folder / METRICS_FILE), itemgetter("stage"))
        }
        self._chores: list[Callable[[], None]] = []
        self.listeners: list[Listener] = []
        """Each is passed every new line of the metrics."""

    @contextmanager
    def tending(self, chore: Callable[[], None]) -> Iterator[None]:
        """Call `chore` after each checkpoint, which is every few seconds."""
        self._chores.append(chore)
        yield
        self._chores.remove(chore)

    def save(self, stage: str, tensors: Tensors, metadata: Mapping[str, Any]) -> None:
        self.unfinished.mkdir(exist_ok=True)
        write_tensors(self.unfinished / f"{stage}.safetensors", "a checkpoint", tensors, metadata)
        for chore in self._chores:
            chore()

    def restore(self, stage: str) -> Checkpoint:
        path = self.unfinished / f"{stage}.safetensors"
        if (shared := self._shared_path(stage)) and shared.exists():
            path = shared
        return read_tensors(path, "a checkpoint", "Delete that file to redo its stage") if path.exists() else ({}, {})

    def set_metrics(self, stage: str, history: History) -> None:
        """The whole file is rewritten, so a resumed run leaves no line twice."""
        known, self._metrics[stage] = len(self._metrics.get(stage, ())), list(history)
        entries = ({"stage": name, **entry} for name, some in self._metrics.items() for entry in some)
        write_metrics(self.folder / METRICS_FILE, entries)
        for entry in history[known:]:
            for listener in self.listeners:
                listener(stage, dict(entry))

    def finish(self) -> None:
        if self.unfinished.exists():
            shutil.rmtree(self.unfinished)

    def share_stages(self) -> None:
        """Call it when learning is over."""
        for path in self.unfinished.glob("*.safetensors"):
            if shared := self._shared_path(path.stem):
                shared.parent.mkdir(exist_ok=True)
                path.replace(shared)

    def _shared_path(self, stage: str) -> Path | None:
        return (
            self.stages / f"{stage_key(self.config, stage)}.safetensors"
            if self.stages and stage in DEPENDS_ON
            else None
        )


def stored_config(folder: Path) -> Config:
    if not (folder / "config.toml").is_file():
        raise MetamodelError(f"{folder} is not a run folder: it has no config.toml")
    return overlay(Config(), read_table(folder / "config.toml"))


@contextmanager
def open_run(folder: Path, config: Config, quiet: bool = False, stages: Path | None = None) -> Iterator[Run]:
    """Start a run in `folder`, or take up the one there if its config is the same."""
    if folder.is_dir() and not (folder / "config.toml").exists():
        others = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
        if clash := {"model.safetensors", "results.json", METRICS_FILE, "report.html", "sweep.json", "unfinished"} & {
            *others
        }:
            raise MetamodelError(f"{folder} holds {min(clash)} but no config.toml; choose another --out")
    with sole_writer(folder):
        if not (folder / "config.toml").exists():
            write_text(folder / "config.toml", config_text(config))
        elif changed := list(differences(asdict(_as_moved(stored_config(folder), config)), asdict(config))):
            if len(changed) == 1 and changed[0].startswith("data_fingerprint"):
                modules = [f"the module of {name}" for name in (config.env, config.method) if ":" in name]
                source = " or ".join(filter(None, [config.data, config.start, *modules]))
                raise MetamodelError(f"{source} has changed since the run in {folder} began; choose another --out")
            more = f" (and {len(changed) - 3} more)" if len(changed) > 3 else ""
            raise MetamodelError(
                f"{folder} holds a run with another config: {'; '.join(changed[:3])}{more}. Choose another --out"
            )
        elif (stored_config(folder).data, stored_config(folder).start) != (config.data, config.start):
            write_text(folder / "config.toml", config_text(config))
        yield Run(folder, config, quiet, stages)


def resumed(folder: Path, config: Config) -> Config:
    """The config of the run in `folder`, if there is one, under all that was asked for then or now.

    So a default that has changed since the run began makes no difference, and a changed request does.
    """
    if not (folder / "config.toml").is_file():
        return config
    stored = stored_config(folder)
    for name in {*IDENTITY, *stored.asked, *config.asked}:
        stored = with_setting(stored, name, setting(config, name))
    return stored


def _as_moved(stored: Config, asked: Config) -> Config:
    """Data, and the run that is gone on from, are known by their fingerprint, wherever they lie."""
    stored = replace(stored, asked=asked.asked)
    if stored.start and asked.start:
        stored = replace(stored, start=asked.start)
    if stored.data and asked.data:
        stored = replace(stored, data=asked.data)
    is_same = fnmatchcase(asked.data_fingerprint, stored.data_fingerprint)
    return replace(stored, data_fingerprint=asked.data_fingerprint) if is_same else stored
