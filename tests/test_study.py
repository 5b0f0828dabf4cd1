"""Studies: the grid, running it, and its report."""

import csv
import json
import re
import shutil
from html import escape

import numpy as np
import pytest
from doc_blocks import ROOT
from small_runs import SMALL, command, outcome, refusal, small_run

from metamodel import config_files
from metamodel.errors import MetamodelError
from metamodel.report.statistics import interquartile_mean, mean_over_seeds, probability_of_improvement
from metamodel.report.study_cells import Group
from metamodel.report.study_plots import curves_figure, learning_figure
from metamodel.report.study_tables import learning_sheet, statistics_sheet
from metamodel.study import running
from metamodel.study.grid import read_study
from metamodel.study.source import source_version
from metamodel.train import rounds
from metamodel.workers.launcher import loopback_cluster

CONDITIONS = ("iid", "behavior_ood", "task_ood")
NAME = r"=<b>50% & $x_1$|\input{a}"


def study_file(folder, head, grids=""):
    path = folder / "study.toml"
    path.write_text(f'env = "point_goal"\n{head}\n{SMALL.read_text()}\n{grids}')
    return path


def study(path, *flags):
    return "study", path, "--out", path.parent / "out", "--workers", 0, *flags


def record(folder):
    return json.loads((folder / "out" / "study.json").read_text())


def table(folder, name):
    with (folder / "out" / "tables" / f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_lists_are_alternatives_and_grids_add_up(tmp_path):
    grids = '[[grid]]\nname = "ours"\nmpc.plans = [8, 9]\n[[grid]]\nname = "old"\nmethod = ["focal", "macaw"]'
    cells = read_study(study_file(tmp_path, "seed = [0, 1, 2]", grids + '\nevaluation.planners = ["policy"]')).cells
    assert [cell.variant for cell in cells[::3]] == [
        "ours, mpc.plans=8",
        "ours, mpc.plans=9",
        "old, focal",
        "old, macaw, model-free",
    ]
    assert [cell.config.seed for cell in cells] == [0, 1, 2] * 4
    assert len({cell.name for cell in cells}) == 12


@pytest.mark.parametrize("path", sorted((ROOT / "configs" / "studies").glob("*.toml")), ids=lambda path: path.stem)
def test_each_run_of_a_shipped_study_has_data_and_tasks_of_its_own(path):
    seeds = {(each.seed, each.collect.seed, each.tasks.seed) for each in (c.config for c in read_study(path).cells)}
    assert len(seeds) >= 3 and all(len({*three}) == 1 for three in seeds)


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        ("sead = [0, 1]", "sead"),
        ("seed = []", "empty list"),
        ("seed = [0, -1]", "seed"),
        ('method = ["focal", "pearl"]', "unknown method 'pearl'"),
        (f"seed = {list(range(1000))}\nthreads = {list(range(1, 1000))}", "999,000 runs"),
    ],
    ids=["key", "empty", "value", "method", "size"],
)
def test_a_bad_study_is_refused_before_any_work(head, cause, tmp_path):
    assert cause in refusal(*study(study_file(tmp_path, head)))
    assert not (tmp_path / "out").exists()


def test_a_dry_run_lists_the_runs_and_writes_nothing(tmp_path, capsys):
    command(*study(study_file(tmp_path, "seed = [0, 1]"), "--dry-run"))
    assert re.search(
        r"To do: 2 runs and \d datasets, roughly [\d.]+ minutes", " ".join(capsys.readouterr().out.split())
    )
    assert not (tmp_path / "out").exists()


def test_a_failed_cell_is_named_and_only_missing_cells_run_again(shared_folder, tmp_path, monkeypatch):
    train, started, broken = running.train, [], {1}

    def counted(config, *more):
        started.append(config.seed)
        if config.seed in broken:
            raise rounds.diverged("model")
        return train(config, *more)

    monkeypatch.setattr(running, "train", counted)
    assert "1 of the runs failed" in refusal(*study(study_file(tmp_path, "seed = [1, 0]")))
    assert table(tmp_path, "returns")[0]["seeds"] == "1 of 2"
    (missing,) = table(tmp_path, "missing")
    assert missing["seed"] == "1" and "diverged" in missing["cause"]
    (finished,) = record(tmp_path)["results"]
    assert outcome(tmp_path / "out" / "runs" / finished) == outcome(small_run(shared_folder, tmp_path / "alone"))

    assert record(tmp_path)["results"][finished]["commit"] == source_version()

    broken.clear()
    monkeypatch.setattr("metamodel.study.record.source_version", lambda: "later")
    shutil.rmtree(tmp_path / "out" / "runs")  # as in a fresh clone of results/
    command(*study(study_file(tmp_path, "seed = [1, 0, 2]")))
    assert started == [1, 0, 1, 2]
    assert [each["commit"] for each in record(tmp_path)["results"].values()] == [source_version(), "later", "later"]
    assert table(tmp_path, "returns")[0]["seeds"] == "3"
    assert not (tmp_path / "out" / "tables" / "missing.csv").exists()
    returns = [
        next(row["return"] for row in result["rows"] if row["default"] and row["condition"] == "iid")
        for result in record(tmp_path)["results"].values()
    ]
    (row,) = [row for row in table(tmp_path, "statistics") if row["condition"] == "iid"]
    assert float(row["mean"]) == pytest.approx(np.mean(returns), abs=0.051)


def test_shared_stages_change_no_result_and_names_stay_text(shared_folder, tmp_path):
    grids = f"[[grid]]\nname = '{NAME}'\nadapt.fit = false\n[[grid]]\nname = 'plain'"
    command(*study(study_file(tmp_path, f"title = '{NAME}'", grids)))
    out, plain = tmp_path / "out", record(tmp_path)["cells"][1]["run"]
    assert len(list((out / "stages").glob("model-*"))) == 1
    assert outcome(out / "runs" / plain) == outcome(small_run(shared_folder, tmp_path / "alone"))

    page = (out / "report.html").read_text()
    assert escape(NAME) in page and "<b>50" not in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert table(tmp_path, "returns")[0]["variant"] == "'" + NAME
    assert r"=\<b\>50% \& \$x_1\$\|\\input{a}" in (out / "tables" / "returns.md").read_text()
    latex = (out / "tables" / "returns.tex").read_text()
    assert r"50\% \& \$x\_1\$\textbar{}\textbackslash{}input\{a\}" in latex
    assert (out / "figures" / "point_goal-extrapolation.pdf").read_bytes().startswith(b"%PDF")


def test_a_study_on_a_cluster_brings_its_runs_and_data_back(shared_folder, tmp_path, monkeypatch):
    expected = outcome(small_run(shared_folder, tmp_path / "alone"))
    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "cache"))
    with loopback_cluster() as cluster:
        command(*study(study_file(tmp_path, ""), "--ray-address", cluster.address))
    (run,) = (tmp_path / "out" / "runs").iterdir()
    assert outcome(run) == expected
    assert len(list((tmp_path / "cache").glob("*/logs.safetensors"))) == 1


def test_a_changed_default_renames_no_run(tmp_path, monkeypatch):
    path, shipped = study_file(tmp_path, "seed = [0, 1]"), config_files._shipped
    before = read_study(path).cells
    monkeypatch.setattr(config_files, "_shipped", lambda *place: shipped(*place) | {"mpc": {"plans": 5}})
    after = read_study(path).cells
    assert [cell.name for cell in after] == [cell.name for cell in before] and after[0].config != before[0].config


def test_two_grids_cannot_share_a_name(tmp_path):
    grids = "[[grid]]\nname = 'a'\nadapt.fit = false\n[[grid]]\nname = 'a'"
    with pytest.raises(MetamodelError, match="both called 'a'"):
        read_study(study_file(tmp_path, "", grids))


def test_statistics_against_values_worked_out_by_hand():
    half = 4.302653 / 3**0.5  # Student's t with 2 degrees of freedom
    assert mean_over_seeds([1, 2, 3]) == pytest.approx((2, 2 - half, 2 + half))
    assert mean_over_seeds([5]) == (5, None, None)
    assert interquartile_mean(np.array([[-90, 1, 3, 50], [7, 5, 99, 0]])).value == 4
    # Of the 8 pairings, ours wins 5 and ties 1.
    chance = probability_of_improvement(np.array([[2, 2], [4, 4]]), np.array([[1, 2], [5, 1]]))
    assert chance.value == 5.5 / 8
    assert chance.low <= chance.value <= chance.high and chance.low < chance.high
    # Where each run has its own tasks, the first pair wins 1 and ties 1, and the second wins 1.
    paired = probability_of_improvement(np.array([[2, 2], [4, 4]]), np.array([[1, 2], [5, 1]]), np.eye(2, dtype=bool))
    assert paired == (2.5 / 4, 0, 1)


def test_a_curve_puts_each_runs_returns_at_its_own_tasks():
    def result(places):
        rows = [{"condition": name, "default": True, "task_returns": [10 * x for x in places]} for name in CONDITIONS]
        axis = {"parameter": "goal", "polar": False, "train": [[0, 9]], "ood": [[0, 9]]}
        places = dict.fromkeys(CONDITIONS, places)
        return {"rows": rows, "axis": axis | {"places": places}, "oracles": places}

    group = Group("point_goal", "ood", "ours", results=[result([1, 8]), result([7, 2])])
    ours = [line for line in curves_figure([group]).axes[0].lines if line.get_label() == " ours"]
    assert [line.get_xydata().tolist() for line in ours] == [[[1.5, 15], [7.5, 75]]] * 2


def test_a_learning_curve_counts_the_runs_that_have_one():
    def result(*returns):
        rows = [{"condition": f"few_shot_{played}", "return": value} for played, value in enumerate(returns)]
        return {
            "rows": [
                row | {"default": True, "oracle_return": 90, "task_returns": [0]}
                for row in [*rows, {"condition": "iid"}]
            ]
        }

    group = Group("point_goal", "ood", "ours", results=[result(20, 50), result(40, 50), result()])
    assert learning_sheet([group]).rows == [["point_goal", "ours", "2", "30 ± 127", "50 ± 0", "90"]]
    assert learning_figure([group]).axes[0].lines[0].get_xydata().tolist() == [[0, 30], [1, 50]]


def test_variants_whose_curves_have_fewer_tasks_are_compared_on_those_and_say_so():
    def group(variant, *played):
        rows = [{"condition": "iid", "task_returns": [0] * 4}, {"condition": "few_shot_0", "task_returns": played}]
        result = {"rows": [row | {"default": True, "return": 0} for row in rows], "axis": {}, "oracles": {}}
        return Group("point_goal", "ood", variant, results=[result])

    sheet = statistics_sheet([group("ours", 5, 5), group("theirs", 1, 1, 9, 9)])
    assert sheet.rows[-1][sheet.headers.index("P")] == "1.00"
    assert "In point_goal (ours), the agent with no context given plays only 2 of 4 tasks" in sheet.note
