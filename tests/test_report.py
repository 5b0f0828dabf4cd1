"""The report, for a real run and for results of every other shape."""

import json
import shutil
import subprocess
import sys
from math import inf, nan
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from pages import MODEL_FIGURES, RETURN_FIGURES, Page
from tiny import point_context

from metamodel import MetamodelError
from metamodel.data.arrays import as_transitions
from metamodel.eval.quality import median_error, one_step_error
from metamodel.report.curves import learning_figure
from metamodel.report.model_plots import rollout_figure, task_space_figure
from metamodel.report.page import write_report
from metamodel.report.return_plots import few_shot_figure
from metamodel.storage import read_json, read_metrics, write_json

pytestmark = pytest.mark.draws

OOD = "out of range (task_ood)"


@pytest.fixture
def results(point_run):
    return read_json(point_run / "results.json")


def page_of(results, folder):
    write_json(folder / "results.json", results)
    return Page(write_report(folder))


def points(ax, label):
    return np.concatenate([line.get_xydata() for line in ax.lines if line.get_label() == label])


def default_row(results, condition):
    return next(row for row in results["rows"] if row["default"] and row["condition"] == condition)


def with_one_parameter(results, name, train, ood, angle=False):
    """The same returns, as if the tasks had been spread evenly over these two intervals."""
    for condition, fields in results["tasks"].items():
        values = np.linspace(*(ood if condition == "task_ood" else train), len(fields["distance"]))
        fields["parameters"] = {name: values[:, None].tolist()}
    return results | {"ranges": {"train": {name: [train]}, "ood": {name: [ood]}}, "angles": [name] * angle}


def test_a_runs_page_is_complete_and_needs_nothing_else(point_run, results):
    page = Page(point_run / "report.html")

    assert page.figures.keys() == RETURN_FIGURES | MODEL_FIGURES | {"learning", "sweep"}
    assert next(iter(page.figures)) == "sweep" and "goal_x: the return holds" in page.text
    assert {path.stem for path in (point_run / "figures").glob("*.pdf")} == page.figures.keys()
    assert {path.stem for path in (point_run / "tables").glob("*.csv")} == {
        "returns",
        "controls",
        "model",
        "representation",
    }
    assert all(ElementTree.fromstring(svg).tag.endswith("svg") for svg in page.figures.values())
    for row in results["rows"]:
        promised = "-" if row["promised_return"] is None else f"{row['promised_return']:.1f}"
        assert f"{row['return']:.1f} {promised} {row['oracle_return']:.1f} {row['random_return']:.1f}" in page.text
    quality = results["model"]["task_ood"]
    assert f"task_ood {quality['error']:.3g} {quality['median_error']:.3g}" in page.text
    assert f"{quality['coverage_90']:.1%}" in page.text
    assert (point_run / "config.toml").read_text() in page.text
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert all(link.startswith("data:") for link in links)


def test_another_process_writes_the_same_page_and_leaves_matplotlib_alone(point_run, tmp_path):
    folder = shutil.copytree(point_run, tmp_path / "run", ignore=shutil.ignore_patterns("report.html"))
    script = """
import pathlib, sys, matplotlib
before = dict(dict.items(matplotlib.rcParams))
from metamodel.report.page import write_report
write_report(pathlib.Path(sys.argv[1]))
assert "matplotlib.pyplot" not in sys.modules and dict(dict.items(matplotlib.rcParams)) == before
"""
    subprocess.run([sys.executable, "-c", script, folder], check=True)
    assert (folder / "report.html").read_bytes() == (point_run / "report.html").read_bytes()


def test_a_wild_step_decides_the_mean_error_and_not_the_median(point_dynamics):
    episode = as_transitions("an episode", **point_context(seed=1))
    wild = episode._replace(reward=episode.reward + 100 * (torch.arange(episode.size) == 3))
    assert one_step_error(point_dynamics, wild) > 100 * one_step_error(point_dynamics, episode)
    assert median_error(point_dynamics, wild) == pytest.approx(median_error(point_dynamics, episode), rel=0.5)


def test_the_few_shot_curve_is_in_order_of_episodes_and_at_its_own_tasks(results):
    assert few_shot_figure(results) is None
    first = default_row(results, "few_shot_0")
    first |= {"return": 0, "task_returns": [5, 6, 7]}
    results["rows"] += [first | {"condition": f"few_shot_{k}", "return": 2 * k} for k in range(11, 0, -1)]

    assert points(few_shot_figure(results).axes[0], "mean over tasks").tolist() == [[k, 2 * k] for k in range(12)]


def test_rollouts_leave_out_columns_that_never_change(results):
    for quality in results["model"].values():
        quality["rollout"] = {key: [[7, *obs] for obs in path] for key, path in quality["rollout"].items()}
    assert rollout_figure(results | {"obs_names": []}).axes[0].get_title() == "observation 1"
    results["obs_names"].insert(0, "constant")
    first, *_, last = rollout_figure(results).axes
    rollout = results["model"]["task_ood"]["rollout"]

    assert first.get_title() == "x"
    assert points(last, "true")[:, 1].tolist() == [obs[2] for obs in rollout["true"]]
    assert points(last, "predicted, task_ood")[:, 1].tolist() == [obs[2] for obs in rollout["predicted"]]


def test_a_task_space_of_one_coordinate_has_a_line_for_each_set(results):
    for fields in results["tasks"].values():
        fields["coordinates"] = [point[:1] for point in fields["coordinates"]]
    ax = task_space_figure(results).axes[0]

    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["train", "iid", "behavior_ood", "task_ood"]
    assert points(ax, OOD).tolist() == [[x, ax.get_yticks()[3]] for (x,) in results["tasks"]["task_ood"]["coordinates"]]


def test_learning_curves_show_the_stages_that_were_logged(point_run):
    metrics = read_metrics(point_run / "metrics.jsonl")
    axes = learning_figure(metrics).axes
    assert [ax.get_title() for ax in axes] == ["Data", "Model", "Critic", "Policy"]
    logged = [[entry["step"], entry["held_out_error"]] for entry in metrics if entry["stage"] == "model"]
    assert points(axes[1], "own context").tolist() == logged

    unwatched = [{key: value for key, value in entry.items() if key != "training_return"} for entry in metrics]
    assert [ax.get_title() for ax in learning_figure(unwatched).axes] == ["Data", "Model", "Critic"]


def test_a_reevaluation_of_another_planner_with_no_ood_tasks(results, tmp_path):
    rows = [row for row in results["rows"] if row["tasks"] != "task_ood" and row["planner"] == "policy"]
    results |= {"rows": [row | {"planner": "mpc", "default": False} for row in rows], "warning_auroc": None}
    del results["model"]["task_ood"], results["tasks"]["task_ood"]
    results["ranges"]["ood"] = {}
    page = page_of(results, tmp_path)

    assert page.figures.keys() == RETURN_FIGURES | MODEL_FIGURES
    assert "mpc" in page.figures["returns"] and "has no sweep" in page.text
    assert "no OOD tasks" in page.text
    assert "no training metrics" in page.text
    assert "AUROC" not in page.text


@pytest.mark.parametrize("held_out", [True, False])
def test_a_run_with_no_environment(results, tmp_path, held_out):
    tasks = {"train": {"coordinates": results["tasks"]["train"]["coordinates"]}}
    if held_out:
        tasks["held_out"] = {k: v for k, v in results["tasks"]["iid"].items() if k not in ("parameters", "distance")}
    model = {"held_out": results["model"]["iid"] | {"wrong_context_error": None}} if held_out else {}
    results |= {"ranges": {}, "angles": []}
    (tmp_path / "config.toml").write_text('data = "/logs/<i>robots & $arms"')
    results |= {"env": "", "rows": [], "model": model, "tasks": tasks, "warning_auroc": None, "representation": None}
    page = page_of(results, tmp_path)

    assert page.figures.keys() == (MODEL_FIGURES if held_out else {"task_space"})
    assert "no returns were measured" in page.text
    assert "/logs/<i>robots & $arms" in page.text
    assert "i" not in [tag for tag, _ in page.tags]


def test_missing_values_and_names_that_look_like_markup(results, tmp_path):
    family, parameter = "<script>$\\frac{$</script>", "cost $\\nope$ -->"
    results = with_one_parameter(results, parameter, (1, 1), (2, 3)) | {"env": family}
    for row in results["rows"]:
        row["normalised_score"] = None
    for name, quality in results["model"].items():
        quality |= {"wrong_context_error": None, "multi_step_errors": dict.fromkeys(quality["multi_step_errors"])}
        quality["rollout"]["predicted"][-1] = [inf, nan]
        results["tasks"][name]["error"][:3] = 0, None, inf
    page = page_of(results, tmp_path)

    assert family in page.text
    assert parameter in page.text
    assert "script" not in [tag for tag, _ in page.tags]
    assert "None" not in page.text
    assert ElementTree.fromstring(page.figures["task_space"]).findall(".//{*}script") == []
    assert "cost $\\nope$" in page.figures["task_space"]


@pytest.mark.parametrize(
    ("line", "message"), [('{"stage": "mod', "cannot read .*metrics"), (json.dumps({"format_version": 99}), "upgrade")]
)
def test_unreadable_metrics_are_named_and_leave_the_old_page(results, tmp_path, line, message):
    (tmp_path / "metrics.jsonl").write_text(line)
    (tmp_path / "report.html").write_text("old")
    with pytest.raises(MetamodelError, match=message):
        page_of(results, tmp_path)
    assert (tmp_path / "report.html").read_text() == "old"
