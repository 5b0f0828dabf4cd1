"""What each command does."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .collect.collector import complete
from .collect.dataset import MANIFEST, Dataset, collected_with, mismatches
from .collect.simulators import action_bounds
from .config import Config
from .config_files import TRAINED, Table, assignments, build_config, named_in, overlay, read_table
from .errors import MetamodelError
from .eval.sweep import Request
from .flags import Collect, Configured, Envs, Evaluate, Report, Study, Sweep, Train
from .methods.model_free import load_trained
from .progress import Progress
from .report.prediction_tables import prediction_sheets
from .report.sweep_tables import sweep_sheet, verdicts
from .report.tables import Sheet
from .report.terminal import print_families, print_sheets, result_sheets
from .run import pipeline
from .run.evaluating import reevaluate
from .run.folder import stored_config
from .run.memory import check_memory
from .run.pretrained import pretrained, pretrained_names
from .run.resources import Resources
from .run.sources import relocated, run_config
from .run.sweeping import failures, read_sweep, sweep_into
from .storage import read_json, replacing, sole_writer, write_json

CHANGEABLE = (  # after training
    *("adapt", "imagination", "mpc", "guided", "gradient", "evaluation"),
    *("tasks.ood", "tasks.further", "tasks.move_all", "tasks.test_count"),
)


def train(flags: Train) -> None:
    given = _given(seed=flags.seed, method=flags.method, data=flags.data and str(flags.data))
    given |= _given(model_free=flags.model_free or None, quality=flags.quality, start=flags.start and str(flags.start))
    config = run_config(*_tables(flags, flags.episodes), given)
    if config.start and not flags.out:
        raise MetamodelError("--from needs --out, the new run's folder")
    _find_users_modules(config)
    folder = flags.out or Path("runs") / (config.env.replace(":", "_").replace("/", "_") or _data_name(config))
    resources = Resources(flags.workers, flags.ray_address, flags.device, tensorboard=flags.tensorboard)
    pipeline.train(config, folder, resources, allow_pickle=flags.allow_pickle)
    _show_finished(folder)


def evaluate(flags: Evaluate) -> None:
    source, changes = _model_source(flags.run), assignments(flags.set)
    is_run = source.is_dir()
    out = flags.out or (source if is_run else Path("runs") / f"{source.stem}-pretrained")
    model = load_trained(source)
    config = overlay(model.config, {"evaluation": {"episodes": 0, "curve_tasks": 0}})
    if is_run:
        config = stored_config(source) if flags.data else relocated(source)
    config = _changed(config, changes, flags, in_place=not flags.out or out.resolve() == source.resolve())
    if flags.data:
        if flags.planner or flags.video or flags.agent or flags.episodes is not None:
            raise MetamodelError(
                "--data scores predictions alone; --planner, --agent, --episodes and --video need a simulator"
            )
        scores = pipeline.evaluate_on_logs(source, out, config, flags.data, flags.allow_pickle)
        _show_finished(out, prediction_sheets({str(flags.data): scores}))
        return
    _find_users_modules(config, flags.agent)
    if flags.video:
        from .report.video import film

        if flags.agent:
            raise MetamodelError("--video films the run's own planners, and not an --agent")
        for path, task in film(source, out, config, flags.planner).items():
            print(f"video: {path} ({task})")
        return
    planner = flags.planner or (model.default_planner if flags.agent else None)
    planners, resources = (
        [planner] if planner else config.evaluation.planners,
        Resources(flags.workers, flags.ray_address),
    )
    failed = reevaluate(source, model, out, config, planners, resources, flags.agent)
    _show_finished(out)
    _raise_for(failed, "the results leave them out")


def sweep(flags: Sweep) -> None:
    source, vary = _model_source(flags.run), _varied(flags.vary)
    for name, least, most in (("points", 2, 1000), ("repeats", 2, 1000), ("episodes", 0, 1000)):
        if not least <= getattr(flags, name) <= most:
            raise MetamodelError(f"--{name} must be from {least} to {most}, not {getattr(flags, name)}")
    out = flags.out or (source / "sweep" if source.is_dir() else Path("runs") / f"{source.stem}-sweep")
    model = load_trained(source)
    _find_users_modules(model.config)
    request = Request(flags.planner or model.default_planner, flags.points, flags.repeats, flags.episodes, vary)
    found = sweep_into(out, model, source, request, Resources(flags.workers, flags.ray_address))
    report(Report((out,)))
    _raise_for(failures(found), "the sweep has gaps there")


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
    report(Report((out,)))
    if errors:
        raise MetamodelError(f"{len(errors)} of the runs failed, first {next(iter(errors))}; run again to retry them")


def report(flags: Report) -> None:
    from .report.comparison import compare
    from .report.page import report_on, write_sweep_report
    from .report.study_cells import STUDY_FILE, read_groups
    from .report.study_page import write_study_report
    from .report.study_tables import controls_sheet, missing_sheet, summary_sheet

    if not (folders := [folder.expanduser() for folder in flags.runs]):
        raise MetamodelError("name a run, a sweep or a study; or several runs to compare")
    if len(folders) > 1:
        sheet, page = compare(folders, flags.out or Path("runs") / "comparison")
        print_sheets(sheet)
        print(f"report: {page}")
    elif flags.out:
        raise MetamodelError("--out is for a comparison of two runs or more; one report is written in its own folder")
    elif ((folder := folders[0]) / STUDY_FILE).exists():
        groups = read_groups(folder)
        print_sheets(summary_sheet(groups), controls_sheet(groups), missing_sheet(groups))
        print(f"report: {report_on(folder, write_study_report)}")
    elif (folder / pipeline.RESULTS_FILE).exists():
        _show_finished(folder)
    elif not (folder / "config.toml").exists() and (found := read_sweep(folder)):
        print_sheets(sweep_sheet(found))
        print(*verdicts(found).values(), f"report: {report_on(folder, write_sweep_report)}", sep="\n")
    else:
        raise MetamodelError(f"{folder} has no {pipeline.RESULTS_FILE}: it is not a finished run, sweep or study")


def envs(flags: Envs) -> None:
    print_families()


def _show_finished(folder: Path, sheets: Sequence[Sheet] = ()) -> None:
    """Prints `sheets`, or else all the results. The page comes last, so that its failure is the last thing said."""
    from .report.page import report_on

    print_sheets(*sheets or result_sheets(read_json(folder / pipeline.RESULTS_FILE)))
    if not sheets and (found := read_sweep(folder)):
        print("How far it holds", *verdicts(found).values(), "", sep="\n")
    print(f"report: {report_on(folder)}")


def _data_name(config: Config) -> str:
    data = Path(config.data)
    return data.name if data.is_dir() else data.stem


def _model_source(run: Path) -> Path:
    """A run's folder, or a model's file."""
    if not ((source := pretrained(str(run)) or run).is_file() or (source / "config.toml").is_file()):
        names = ", ".join(pretrained_names())
        raise MetamodelError(f"{run} is not a run folder, as it has no config.toml, nor one of the models {names}")
    return source


def _changed(config: Config, changes: Sequence[Table], flags: Evaluate, in_place: bool) -> Config:
    """Under the `--set` and `--episodes` of `evaluate`. A new OOD range takes the place of the old one, whole."""
    overlay(config, *changes)  # refuses unknown settings
    names = [name for change in changes for name in named_in(change, config)]
    names = [name for name in names if not (flags.data and name.startswith("columns."))]
    if names and in_place:
        raise MetamodelError("--set needs --out, so that a run's results always match its config.toml")
    if fixed := [name for name in names if not {name, name.partition(".")[0]} & {*CHANGEABLE}]:
        what = fixed[0] if fixed[0].startswith("tasks.") else fixed[0].partition(".")[0]
        raise MetamodelError(f"{what} cannot change after training; {', '.join(CHANGEABLE)} can")
    if "tasks.ood" in names:
        config = replace(config, tasks=replace(config.tasks, ood={}, further={}))
    return overlay(config, *_with_episodes(changes, flags.episodes))


def _varied(texts: Sequence[str]) -> dict[str, tuple[float, float] | None]:
    varied: dict[str, tuple[float, float] | None] = {}
    for name, equals, ends in (text.partition("=") for text in texts):
        if name in varied:
            raise MetamodelError(f"--vary names {name} twice; give it one range")
        try:
            low, high = map(float, ends.split(":")) if equals else (0, 0)
        except ValueError as error:
            raise MetamodelError(f"--vary takes NAME=LOW:HIGH, such as mass=0.1:10, not {name}={ends}") from error
        varied[name] = (low, high) if equals else None
    return varied


def _raise_for(failed: Sequence[str], effect: str) -> None:
    if failed:
        raise MetamodelError(
            f"{len(failed)} of the tasks failed, and {effect}. The first: {' '.join(failed[0].split())}"
        )


def _tables(flags: Configured, episodes: int | None = None) -> list[Table]:
    file = read_table(flags.config) if flags.config else {}
    for key in ("data", "start"):
        if isinstance(file.get(key), str) and file[key] and flags.config:
            file[key] = str(flags.config.parent / Path(file[key]).expanduser())
    changes = _with_episodes(assignments(flags.set), episodes)
    return [file, *changes, _given(env=flags.env, split=flags.split, preset=flags.preset)]


def _with_episodes(changes: Sequence[Table], episodes: int | None) -> list[Table]:
    """`--episodes` wins over `--set`, as other flags do. They are played in every task, unless `--set` says not."""
    if episodes is None:
        return [*changes]
    return [{"evaluation": {"curve_tasks": 0}}, *changes, {"evaluation": {"episodes": episodes}}]


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _find_users_modules(config: Config, agent: str | None = None) -> None:
    """Last on the path, so that the user's files cannot shadow a library."""
    if (agent or ":" in config.env + config.method) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
