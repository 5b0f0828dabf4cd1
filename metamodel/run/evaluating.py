"""Score a finished model again in its simulator: with other planners, settings or test ranges, or a user's agent."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..collect.collector import complete
from ..collect.dataset import Dataset
from ..config import Config, Planner, check_planners
from ..errors import MetamodelError
from ..eval.own_agent import find_agent
from ..eval.protocol import evaluate, evaluate_agent, task_set
from ..eval.results import assemble, merge_rows, rows_of
from ..methods.model_free import Trained
from ..storage import read_json, write_json
from .folder import open_run, stored_config
from .memory import check_memory
from .pipeline import RESULTS_FILE
from .resources import Resources
from .sources import open_dataset
from .sweeping import SWEEP_FILE, small_sweep


def reevaluate(
    source: Path,
    model: Trained,
    out: Path,
    config: Config,
    planners: Sequence[Planner],
    resources: Resources,
    agent: str | None = None,
) -> list[str]:
    """Score the model from `source` under `config`. Rows in `out` for other planners are kept.

    Returns the cause of each task that failed. Those are left out of the results.
    """
    check_planners(config, planners)
    if agent:
        find_agent(agent)
    if (dataset := dataset_to_test(model, config)) is None:
        raise MetamodelError(
            f"{source} was trained without --env, so there is no environment to evaluate it in; give logs as --data"
        )
    check_memory(config, *dataset.sizes, learns=False)
    in_place = out.resolve() == source.resolve()
    if in_place and not (out / RESULTS_FILE).exists():
        raise MetamodelError(f"{source} is not finished: run its train command again, or give --out")
    recorded = replace(stored_config(out), data=config.data) if in_place else config
    if config.evaluation.episodes > model.config.evaluation.episodes and model.default_planner not in planners:
        raise MetamodelError(
            f"--episodes are played by the default planner, {model.default_planner}; do not leave it out"
        )
    model = replace(model, config=config)
    with resources.open(config, agent=agent) as workers, open_run(out, recorded, resources.quiet) as run:
        complete(dataset, workers, run.progress)
        _check_same_oracles(out, dataset)
        theirs = evaluate_agent(run, model, dataset, workers, agent) if agent else {}
        results = assemble(model, dataset, ours := evaluate(run, model, dataset, workers, planners, lenient=True))
        results["rows"] += rows_of(model, dataset, theirs, agent) if agent else []
        if (out / RESULTS_FILE).exists():
            results = merge_rows(read_json(out / RESULTS_FILE), results)
        if not (out / SWEEP_FILE).exists():
            small_sweep(run, model, dataset.benchmark, workers)
        write_json(out / RESULTS_FILE, results)
        run.finish()
        failed = [
            record["failure"] for some in (*theirs.values(), *ours.values()) for record in some if "failure" in record
        ]
        for cause in failed:
            run.progress.say(f"failed: {cause}", on_screen=False)
    return failed


def dataset_to_test(model: Trained, config: Config) -> Dataset | None:
    """Test tasks that are new to the model's run get no oracle, if it would have to be trained."""
    if (dataset := open_dataset(config)) and config.tasks != model.config.tasks:
        dataset.train_no_oracle_beyond(Dataset(model.config))
    return dataset


def _check_same_oracles(folder: Path, dataset: Dataset) -> None:
    """Rows from two datasets must not be mixed."""
    rows = read_json(folder / RESULTS_FILE)["rows"] if (folder / RESULTS_FILE).exists() else []
    for row in rows:
        oracle = row["task_oracle_returns"]
        if oracle and dataset.policies(task_set(row["tasks"]))["oracle"][: len(oracle)].tolist() != oracle:
            raise MetamodelError(f"the results in {folder} are from other data than is here now; give another --out")
