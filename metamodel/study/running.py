"""Run a study's datasets and then its cells, one job each."""

from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from ..collect.collector import complete
from ..collect.dataset import MANIFEST, Dataset, cache_root
from ..config import Config
from ..errors import MetamodelError
from ..methods.registry import find_objective
from ..progress import Progress
from ..run.folder import resumed
from ..run.memory import check_memory
from ..run.pipeline import RESULTS_FILE, train
from ..run.resources import Resources
from ..run.sources import open_dataset
from ..storage import replacing, sole_writer
from ..workers import Shared, Workers, open_workers
from .grid import Study
from .record import Record

Files = dict[str, bytes]


def datasets_of(study: Study, folder: Path) -> dict[str, Dataset]:
    """Each run's dataset, shared among the runs that need the same files. Refuses unknown families and methods."""
    distinct: dict[tuple[Path, ...], Dataset] = {}
    datasets = {}
    for cell in study.cells:
        find_objective(cell.config.method)
        dataset = open_dataset(resumed(folder / "runs" / cell.name, cell.config))
        assert dataset is not None  # every cell has an env
        check_memory(cell.config, *dataset.sizes)
        datasets[cell.name] = distinct.setdefault(tuple(dataset.files), dataset)
    return datasets


def run_study(study: Study, folder: Path, resources: Resources) -> Record:
    datasets, record = datasets_of(study, folder), Record(study, folder.absolute())
    configs = {cell.name: cell.config for cell in study.cells if cell.name not in record.results}
    if resources.ray_address and any(config.data for config in configs.values()):
        raise MetamodelError("a study's `data` is read on this machine, so it cannot run with --ray-address")
    with resources.open(*(cell.config for cell in study.cells)) as workers, sole_writer(folder):
        record.save()
        runner = _Runner(record, workers, Progress(folder / "log.txt", resources.quiet), bool(resources.ray_address))
        runner.collect({name: datasets[name] for name in configs})
        runner.train({name: config for name, config in configs.items() if name not in record.errors}, datasets)
    return record


class _Runner:
    """Workers on this machine write in place, and so resume within a run. A cluster's send their files back."""

    def __init__(self, record: Record, workers: Workers, progress: Progress, remote: bool) -> None:
        self.record, self.workers, self.progress, self.remote = record, workers, progress, remote

    def collect(self, datasets: Mapping[str, Dataset]) -> None:
        lacking = {dataset: None for dataset in datasets.values() if dataset.missing()}
        jobs = {f"dataset {index + 1}, {dataset.config.env}": dataset for index, dataset in enumerate(lacking)}
        for job, dataset in jobs.items():
            if self.remote:
                self.workers.submit(job, _elsewhere, _collect, dataset.config, _read(dataset.folder, dataset.files))
            else:
                self.workers.submit(job, _collect, dataset.config, cache_root())
        with self.progress.stage("datasets", len(jobs)) as advance:
            for job, outcome in self.workers.outcomes():
                if isinstance(outcome, MetamodelError):
                    self._fail([name for name, dataset in datasets.items() if dataset is jobs[job]], outcome)
                elif self.remote:
                    with jobs[job].lock():
                        _write(cache_root(), outcome)
                advance(1)

    def train(self, configs: Mapping[str, Config], datasets: Mapping[str, Dataset]) -> None:
        shared: dict[Dataset, Shared] = {}
        for name, config in configs.items():
            dataset, folder = datasets[name], self.record.run_folder(name)
            if not self.remote:
                self.workers.submit(name, _train, config, cache_root(), folder, self.record.folder / "stages")
                continue
            if dataset not in shared:
                shared[dataset] = self.workers.share(_read(dataset.folder, dataset.files))
            self.workers.submit(name, _elsewhere, _train, config, shared[dataset], name)
        with self.progress.stage("runs", len(configs)) as advance:
            for name, outcome in self.workers.outcomes():
                if isinstance(outcome, MetamodelError):
                    self._fail([name], outcome)
                else:
                    _write(self.record.run_folder(name).parent, outcome or {})
                    self.record.take(name, self.record.commit)
                    self.record.save()
                advance(1)

    def _fail(self, names: list[str], error: MetamodelError) -> None:
        self.record.errors |= dict.fromkeys(names, str(error))
        self.record.save()
        self.progress.say(str(error))


def _collect(config: Config, cache: Path) -> None:
    dataset = open_dataset(config, cache)
    assert dataset is not None
    with open_workers(0) as workers:
        complete(dataset, workers, Progress(quiet=True))


def _train(config: Config, cache: Path, folder: Path | str, stages: Path | None = None) -> None:
    """A relative `folder` lies in `cache`."""
    train(config, cache / folder, Resources(quiet=True, cache=cache, stages=stages))


def _elsewhere(work: Callable[..., None], config: Config, given: Files, *more: str) -> Files:
    """Do `work` in a scratch folder that holds `given`, and return the files it adds."""
    with TemporaryDirectory() as scratch:
        root = Path(scratch)
        _write(root, given)
        work(config, root, *more)
        made = {path.relative_to(root).as_posix(): path for path in root.glob("*/[!.]*") if path.is_file()}
        return {name: path.read_bytes() for name, path in made.items() if name not in given}


def _read(folder: Path, paths: list[Path]) -> Files:
    return {f"{folder.name}/{path.name}": path.read_bytes() for path in paths if path.exists()}


def _write(root: Path, files: Files) -> None:
    # These two go last, because they mark their folder as whole.
    for name in sorted(files, key=lambda name: name.endswith((RESULTS_FILE, MANIFEST))):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(root / name) as partial:
            partial.write_bytes(files[name])
