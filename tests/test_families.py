"""`metamodel train --env FAMILY`, with each family's own settings, through to its whole report."""

import pytest
from pages import MODEL_FIGURES, RETURN_FIGURES, Page
from small_runs import command, results

from metamodel.config_files import build_config, setting
from metamodel.envs.registry import FAMILIES, find_family

# Only counts of updates and of steps belong here. All else, such as the numbers of tasks, is as users get it.
LOWERED = {
    "collect.steps": 1000,
    "collect.checkpoints": 2,  # each logs an episode or more in every task, whatever `steps` is
    "model.probe_updates": 1,
    "model.updates": 4,
    "policy.updates": 4,
    "imagination.updates": 1,
    "imagination.horizon": 2,
    "adapt.dyna_updates": 1,
    "guided.horizon": 1,
}
EPISODE_STEPS = 6


@pytest.mark.draws
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_and_reports_with_its_own_settings(family, tmp_path, monkeypatch, capsys):
    if family == "reach":
        pytest.importorskip("metaworld")
    config = build_config({"env": family})
    assert all(count <= setting(config, name) for name, count in LOWERED.items())
    monkeypatch.setattr(type(find_family(family)), "episode_steps", EPISODE_STEPS)
    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "cache"))  # it does not tell episodes' lengths apart
    monkeypatch.chdir(tmp_path)
    command("train", "--env", family, "--workers", 0, *(f"--set={name}={count}" for name, count in LOWERED.items()))

    folder, printed = tmp_path / "runs" / family, capsys.readouterr().out.splitlines()
    page, curve = Page(folder / "report.html"), config.evaluation
    assert printed[-1] == f"report: {folder.relative_to(tmp_path) / 'report.html'}"
    assert page.figures.keys() == RETURN_FIGURES | MODEL_FIGURES | {"learning", "sweep"} | (
        {"few_shot"} if curve.episodes else set()
    )
    rows = results(folder)["rows"]
    assert sum(row["condition"].startswith("few_shot") for row in rows) == curve.episodes + 1
    for row in rows:
        tasks = (row["condition"].startswith("few_shot") and curve.curve_tasks) or config.tasks.test_count
        start = f"{row['condition']} {row['planner']}{' *' * row['default']} {tasks} {row['return']:.1f} "
        (line,) = (line for line in printed if " ".join(line.split()).startswith(start))
        assert line.split()[-1] == f"{row['real_steps']:.0f}"
        assert " ".join(line.split()) in page.text
