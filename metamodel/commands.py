"""What each command does."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .collect.collector import complete
from .collect.dataset import MANIFEST, Dataset, collected_with, mismatches
from .collect.simulators import action_bounds
from .config import Config
from .config_files import TRAINED, Table, assignments, build_config, overlay, read_table
from .errors import MetamodelError
from .flags import Collect, Configured, Envs, Evaluate, Report, Study, Train
from .progress import Progress
from .report.prediction_tables import prediction_sheets
from .report.tables import Sheet
from .report.terminal import print_families, print_sheets, result_sheets
from .run import pipeline
from .run.folder import stored_config
from .run.memory import check_memory
from .run.resources import Resources
from .run.sources import relocated, run_config
from .storage import read_json, replacing, sole_writer, write_json

EVALUATION_SECTIONS = ("adapt", "imagination", "mpc", "guided", "gradient", "evaluation")


def train(flags: Train) -> None:
    given = _given(seed=flags.seed, method=flags.method, data=flags.data and str(flags.data))
    given |= _given(model_free=flags.model_free or None, quality=flags.quality, start=flags.start and str(flags.start))
    config = run_config(*_tables(flags, _curve(flags.episodes)), given)
    if config.start and not flags.out:
        raise MetamodelError("--from needs --out, the new run's folder")
    _find_users_modules(config)
    folder = flags.out or Path("runs") / (config.env.replace(":", "_").replace("/", "_") or _data_name(config))
    resources = Resources(flags.workers, flags.ray_address, flags.device, tensorboard=flags.tensorboard)
    pipeline.train(config, folder, resources, allow_pickle=flags.allow_pickle)
    _show_finished(folder)


def evaluate(flags: Evaluate) -> None:
    changes, out = assignments(flags.set), flags.out or flags.run
    keys = [key for change in changes for key in change if not (flags.data and key == "columns")]
    if keys and out.resolve() == flags.run.resolve():
        raise MetamodelError("--set needs --out, so that a run's results always match its config.toml")
    if fixed := [key for key in keys if key not in EVALUATION_SECTIONS]:
        raise MetamodelError(f"{fixed[0]} cannot change after training; {', '.join(EVALUATION_SECTIONS)} can")
    if flags.data:
        if flags.planner or flags.video or flags.episodes is not None:
            raise MetamodelError("--data scores predictions alone; --planner, --episodes and --video need a simulator")
        config = overlay(stored_config(flags.run), *changes)
        scores = pipeline.evaluate_on_logs(flags.run, out, config, flags.data, flags.allow_pickle)
        _show_finished(out, prediction_sheets({str(flags.data): scores}))
        return
    config = overlay(relocated(flags.run), _curve(flags.episodes), *changes)
    _find_users_modules(config)
    if flags.video:
        from .report.video import film

        for path in film(flags.run, out, config, flags.planner):
            print(f"video: {path}")
        return
    planners = [flags.planner] if flags.planner else config.evaluation.planners
    pipeline.reevaluate(flags.run, out, config, planners, Resources(flags.workers, flags.ray_address))
    _show_finished(out)


def collect(flags: Collect) -> None:
    began = collected_with(flags.out) if (flags.out / MANIFEST).exists() else None
    was_trained = began and began["collect"]["policies"] == "trained"
    config = build_config(TRAINED | {"level_off": began["level_off"]} if began and was_trained else {}, *_tables(flags))
    if not config.env:
        raise MetamodelError("collect needs --env (see `metamodel envs`)")
    _find_users_modules(config)
    dataset, out = Dataset(config), flags.out
    check_memory(config, *dataset.sizes)
    if out.exists() and any(not path.name.startswith(".") for path in out.iterdir()):
        if not (out / MANIFEST).exists():
            raise MetamodelError(f"{out} already holds something else; choose another --out")
        if changed := next(mismatches(out, config), None):
            raise MetamodelError(f"{out} holds another dataset: {changed}. Choose another --out")
    if flags.minari:
        from .data.minari_io import export_minari, require_minari

        require_minari()
    with Resources(flags.workers, flags.ray_address).open(config) as workers, sole_writer(out):
        complete(dataset, workers, Progress())
        logs = dataset.logs  # read, so that a damaged file is not passed on
        write_json(out / MANIFEST, dataset.manifest())
        for path in dataset.files:
            with replacing(out / path.name) as partial:
                shutil.copyfile(path, partial)
        if flags.minari:
            export_minari(logs, out / "minari", config.env, *action_bounds(dataset.benchmark.family))
    print(f"{logs.data.size:,} transitions of {logs.task_count} tasks: {out}")


def study(flags: Study) -> None:
    from .study.estimate import plan_sheet
    from .study.grid import find_study, read_study
    from .study.record import Record
    from .study.running import run_study

    out = flags.out or Path("runs") / flags.file.stem
    plan = read_study(find_study(flags.file), out)
    for cell in plan.cells:
        _find_users_modules(cell.config)
    if flags.dry_run:
        print_sheets(plan_sheet(Record(plan, out), flags.workers))
        return
    errors = run_study(plan, out, Resources(flags.workers, flags.ray_address)).errors
    report(Report(out))
    if errors:
        raise MetamodelError(f"{len(errors)} of the runs failed, first {next(iter(errors))}; run again to retry them")


def report(flags: Report) -> None:
    from .report.page import report_on
    from .report.study_cells import STUDY_FILE, read_groups
    from .report.study_page import write_study_report
    from .report.study_tables import controls_sheet, missing_sheet, summary_sheet

    if (flags.run / STUDY_FILE).exists():
        groups = read_groups(flags.run)
        print_sheets(summary_sheet(groups), controls_sheet(groups), missing_sheet(groups))
        print(f"report: {report_on(flags.run, write_study_report)}")
        return
    if not (flags.run / pipeline.RESULTS_FILE).exists():
        raise MetamodelError(f"{flags.run} has no {pipeline.RESULTS_FILE}: it is not a finished run or a study")
    _show_finished(flags.run)


def envs(flags: Envs) -> None:
    print_families()


def _show_finished(folder: Path, sheets: Sequence[Sheet] = ()) -> None:
    """Prints `sheets`, or else all the results. The page comes last, so that its failure is the last thing said."""
    from .report.page import report_on

    print_sheets(*sheets or result_sheets(read_json(folder / pipeline.RESULTS_FILE)))
    print(f"report: {report_on(folder)}")


def _data_name(config: Config) -> str:
    data = Path(config.data)
    return data.name if data.is_dir() else data.stem


def _tables(flags: Configured, curve: Table | None = None) -> list[Table]:
    file = read_table(flags.config) if flags.config else {}
    for key in ("data", "start"):
        if isinstance(file.get(key), str) and file[key] and flags.config:
            file[key] = str(flags.config.parent / Path(file[key]).expanduser())
    return [file, curve or {}, *assignments(flags.set), _given(env=flags.env, split=flags.split, preset=flags.preset)]


def _curve(episodes: int | None) -> Table:
    return {} if episodes is None else {"evaluation": {"episodes": episodes, "curve_tasks": 0}}


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _find_users_modules(config: Config) -> None:
    """Last on the path, so that the user's files cannot shadow a library."""
    if ":" in config.env + config.method and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
