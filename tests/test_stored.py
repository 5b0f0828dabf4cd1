"""Files as each release wrote them. Never rewrite them: `metamodel/migrations.py` reads them.

`version-1` and `d6a5ea0` are of format version 1, `0671555` of version 2, and `fe6c779` of version 3. `answers.json`
has what each model computed, given no context, and `fe6c779/answers.json` what its plant and its agents did.
"""

import csv
import importlib.metadata
import json
import re
import runpy
import shutil
import tomllib
import warnings
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from small_runs import command, refusal, results

import metamodel
from metamodel.config_files import differences
from metamodel.migrations import RELEASE
from metamodel.report.study_cells import read_study_file
from metamodel.run.folder import stored_config
from metamodel.storage import read_json, read_metrics

STORED = Path(__file__).parent / "stored"
ANSWERS = json.loads((STORED / "answers.json").read_text())
ANSWERS_3 = json.loads((STORED / "fe6c779/answers.json").read_text())
REWARDS = {
    "learned-reward": None,
    "homing": lambda obs, action, next_obs: -next_obs.square().sum(-1),
    "tracking": lambda obs, action, next_obs, goal: -(next_obs - goal).square().sum(-1),
}
RELEASES = {"version-1": "0.1.0", "d6a5ea0": "0.1.0", "0671555": "0.2.0", "fe6c779": "0.3.0"}
# Each release's names in the cache: for its dataset, and for that of the run that was stopped in the collector.
CACHED = {
    "d6a5ea0": ("5632afb1c9c6", "5632afb1c9c6"),
    "0671555": ("b64e8d3225b4", "1444b3bbd2a6"),
    "fe6c779": ("b64e8d3225b4",),
}
KEPT_STAGES = ("structure", "encoder", "model", "actor-critic")  # a policy that learned by other rules begins again
BRAC = '--method=corro --model-free --set=policy.regulariser=brac --set=evaluation.planners=["policy"]'

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Goes into a copy of what a release wrote, with its data in the cache."""

    def enter(release, in_collector=False):
        folder = Path(shutil.copytree(STORED / release, tmp_path / "release"))
        monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(folder)
        if release in CACHED:
            name = f"point_goal-{CACHED[release][in_collector]}-mujoco{importlib.metadata.version('mujoco')}"
            shutil.copytree(next(folder.glob("collector*" if in_collector else "dataset")), tmp_path / "cache" / name)

    return enter


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.suffix in (".toml", ".json", ".jsonl", ".safetensors"))
    return {path: path.read_bytes() for path in files}


def holds(new, old):
    """Whether all that is in `old` is in `new`."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items() if key != "format_version")
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("run", ANSWERS)
def test_a_model_answers_as_it_did_when_given_no_context(run):
    model, expected = metamodel.load(STORED / run), dict(ANSWERS[run])
    obs, action, dynamics, found = expected.pop("obs"), expected.pop("action"), model.condition(), {}
    if "step" in expected:
        step = dynamics.step(obs, action)
        found["step"], found["std"] = [*step.next_obs, step.reward], dynamics.predict(obs, action).std
        found["high"] = dynamics.rollout(obs, [action] * 3).high[-1]
    if "policy" in expected:
        found["policy"] = model.agent(dynamics, "policy").act(obs)
    assert {key: [*map(float, found[key])] for key in found} == {
        key: pytest.approx(values, abs=0.01) for key, values in expected.items()
    }


def assert_predicts(dynamics, recorded, within=0.01):
    assert np.asarray(dynamics.rollout(**recorded["question"]).mean) == pytest.approx(
        np.array(recorded["mean"]), abs=within
    )


def stored_agent(name):
    return metamodel.load_agent(STORED / f"fe6c779/agents/{name}.safetensors", REWARDS[name]), ANSWERS_3["agents"][name]


def test_a_model_with_history_and_exogenous_inputs_predicts_as_it_did():
    model, in_context = metamodel.load(STORED / "fe6c779/plant"), ANSWERS_3["plant in context"]
    assert_predicts(model.condition(), ANSWERS_3["plant"])
    # Estimators may improve, so the context need only move the prediction the way that it did.
    dynamics, alone, then = model.condition(**in_context["context"]), ANSWERS_3["plant"]["mean"], in_context["mean"]
    assert (
        abs(np.asarray(dynamics.rollout(**in_context["question"]).mean) - then).max()
        < abs(np.subtract(alone, then)).max()
    )
    errors = [
        (each.step(*dynamics.context[:2]).next_obs - dynamics.context.next_obs)[:, 0].abs().mean()
        for each in (dynamics, model.condition())
    ]
    assert errors[0] < 0.1 * errors[1]


@pytest.mark.parametrize("name", REWARDS)
def test_an_agent_keeps_its_model_policy_and_experience_and_learns_on(name, tmp_path):
    agent, recorded = stored_agent(name)
    question, aim = recorded["question"], recorded["aim"]
    action = agent.act(obs := question["obs"], **aim)
    assert (agent.planner, agent.experience.size) == (recorded["planner"], recorded["rows"])
    stored = load_file(STORED / f"fe6c779/agents/{name}.safetensors")
    assert all(torch.equal(x, stored[f"world.{key}"]) for key, x in agent.dynamics.world.state_dict().items())
    assert_predicts(agent.dynamics, recorded, 0.05 * np.ptp(recorded["mean"]))  # its residual is fitted anew
    state = agent.dynamics.state(obs, aim.get("exogenous"), question.get("past"))
    with warnings.catch_warnings(action="ignore", category=metamodel.LimitWarning):
        policy = agent.policy
    by_policy = policy(*(torch.as_tensor(x) for x in (state, aim.get("goal")) if x is not None))
    assert by_policy.tolist() == pytest.approx(recorded["policy"], abs=0.01)

    agent.observe(obs, action, None, obs)
    agent.learn(updates=1)
    agent.save(tmp_path / "again")
    assert metamodel.load_agent(tmp_path / "again", REWARDS[name]).experience.size == recorded["rows"] + 1


@pytest.mark.parametrize(
    ("name", "action_name", "places", "beyond"),
    [("homing", "action[1]", ([0, 0.9], [0, -0.9]), [1.5, 0]), ("tracking", "heater", ([56], [35]), [75])],
)
def test_an_agent_keeps_its_limits(name, action_name, places, beyond):
    """Its reward asks for the largest actions at `places`, and no action brings `beyond` within the limit."""
    _, recorded = stored_agent(name)
    (low, high), aim = recorded["limits"][action_name], recorded["aim"]
    with warnings.catch_warnings(action="ignore", category=metamodel.LimitWarning):
        actions = [stored_agent(name)[0].act(obs, **aim)[-1] for obs in places]
    assert (
        sorted(actions) == pytest.approx([low, high], abs=0.1)
        and low - 1e-6 <= min(actions) <= max(actions) <= high + 1e-6
    )
    with pytest.warns(metamodel.LimitWarning):
        stored_agent(name)[0].act(beyond, **aim)


@pytest.mark.parametrize("run", [*ANSWERS, "fe6c779/plant"])
def test_a_finished_run_opens_whole(run, tmp_path):
    folder = STORED / run
    metamodel.load(folder).save(tmp_path / "again.safetensors")
    old, new = load_file(folder / "model.safetensors"), load_file(tmp_path / "again.safetensors")
    if "memory.next_obs" in old:  # most of which are no longer stored twice
        new["memory.next_obs"] = metamodel.load(tmp_path / "again.safetensors").memory.data.next_obs
    # The policy is known by its answers, and predictions are no longer kept within bounds.
    for name in (name for name in old if not re.search(r"^prior\.|^policy\.|domain.obs_(low|high)", name)):
        assert torch.equal(new[name], old[name]), name
    expected = results(folder)
    for row in expected["rows"] if run.startswith("version-1") else ():  # whose oracles are no better than random
        row["normalised_score"] = None
    assert holds(read_json(folder / "results.json"), expected)
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    entries = [*map(json.loads, lines)]
    for entry in entries:
        if entry["format_version"] < 3 and entry["stage"] == "policy":
            entry["stage"] = "imagination"
    assert holds(read_metrics(folder / "metrics.jsonl"), entries)
    settings, now = tomllib.loads((folder / "config.toml").read_text()), asdict(stored_config(folder))
    changed = [text for text in differences(settings, json.loads(json.dumps(now))) if "None there" not in text]
    changed = [text for text in changed if not text.startswith("format_version")]
    changelog = (STORED.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    assert all(f"`{text.split()[0]}`" in changelog for text in changed), changed


@pytest.mark.draws
@pytest.mark.parametrize("run", ["version-1/run", "version-1/model-free run", "0671555/table", "fe6c779/finished"])
def test_a_run_is_reported_and_left_as_it_is(enter, run):
    release, run = run.split("/")
    enter(release)
    before = contents(run)
    command("report", run)
    page = Path(run, "report.html").read_text(encoding="utf-8")
    assert "data:image/svg" in page and f"metamodel {RELEASES[release]}" in page
    assert contents(run) == before


@pytest.mark.parametrize(("release", "run"), [("version-1", "run"), ("0671555", "finished"), ("fe6c779", "finished")])
def test_a_dataset_is_trained_on_without_collecting(enter, release, run):
    enter(release)
    before = contents("dataset")
    brief = [f"--set={name}=2" for name in ("model.probe_updates", "model.updates", "policy.updates")]
    command("train", "--data", "dataset", "--config", f"{run}/config.toml", *brief, "--workers", 0, "--out", "new")
    assert "data: reusing" in Path("new/log.txt").read_text()
    old, new = (results(folder)["rows"][0] for folder in (run, "new"))
    assert (new["oracle_return"], new["task_random_returns"]) == (old["oracle_return"], old["task_random_returns"])
    assert contents("dataset") == before


@pytest.mark.parametrize(
    ("release", "folder", "said", "flags"),
    [
        ("d6a5ea0", "stopped in the collector", "behaviour policies: resuming at 33%", ""),
        ("d6a5ea0", "stopped in the model", "model: resuming at 50%", ""),
        ("d6a5ea0", "stopped in the policy", "imagination: done", ""),
        ("d6a5ea0", "stopped in brac", "actor-critic: resuming at 50%", BRAC),
        (
            "0671555",
            "stopped-in-collector",
            "behaviour policies: resuming at 33%",
            "--set=collect.learner.width=16 --set=collect.steps_per_update=50",
        ),
        ("0671555", "stopped-in-structure", "model: done", ""),
        ("0671555", "stopped-in-encoder", "encoder: resuming at 50%", "--method=focal"),
        ("0671555", "stopped-in-model", "model: resuming at 50%", ""),
        ("0671555", "stopped-in-policy", "imagination: done", ""),
        ("0671555", "stopped-in-brac", "actor-critic: resuming at 50%", BRAC),
        ("0671555", "stopped-in-validation", "validation: done", ""),
        ("0671555", "stopped-in-evaluation", "evaluation: done", ""),
        ("fe6c779", "stopped-in-policy", "policy: resuming at 75%", ""),
        ("fe6c779", "stopped-in-imagination", "imagination: done", ""),
    ],
)
def test_an_unfinished_run_finishes_with_the_command_that_began_it(enter, release, folder, said, flags):
    enter(release, "collector" in folder)
    config = Path(folder, "config.toml").read_bytes()
    learned_before = [entry for entry in read_metrics(Path(folder, "metrics.jsonl")) if entry["stage"] in KEPT_STAGES]
    command("train", "--config", "small.toml", *flags.split(), "--workers", 0, "--out", folder)
    assert said in Path(folder, "log.txt").read_text()
    assert Path(folder, "config.toml").read_bytes() == config
    assert metamodel.load(folder).config == stored_config(Path(folder))
    metrics = read_metrics(Path(folder, "metrics.jsonl"))
    assert all(any(holds(new, old) for new in metrics) for old in learned_before)
    if flags:
        return

    # `finished` is the same run, which its release took to the end.
    new, old = (results(each) for each in (folder, "finished"))
    assert new["rows"][1]["random_return"] == pytest.approx(old["rows"][1]["random_return"], abs=1e-3)
    assert new["model"]["iid"]["error"] < old["model"]["iid"]["error"]
    assert last_training_return(folder) > 0.9 * last_training_return("finished")
    if any(entry["stage"] == "model" for entry in learned_before):  # begun again, it would end 0.2 or more away
        new, old = (load_file(f"{each}/model.safetensors") for each in (folder, "finished"))
        torch.testing.assert_close(new["world.encoder.net.flat"], old["world.encoder.net.flat"], rtol=0, atol=0.01)
        assert "model:" in said or torch.equal(new["world.dynamics.net.flat"], old["world.dynamics.net.flat"])


def last_training_return(folder):
    metrics = read_metrics(Path(folder, "metrics.jsonl"))
    return [entry["training_return"] for entry in metrics if entry["stage"] == "imagination"][-1]


@pytest.mark.parametrize("release", CACHED)
def test_a_finished_run_is_not_trained_again_and_refuses_other_settings(enter, release, capsys):
    enter(release)
    before, words = contents("finished"), ("train", "--config", "small.toml", "--workers", 0, "--out", "finished")
    command(*words)
    assert "already finished" in capsys.readouterr().err
    assert "model.width is 16 there and 17 here" in refusal(*words, "--set=model.width=17")
    assert contents("finished") == before


@pytest.mark.parametrize("release", ["d6a5ea0", "0671555"])
def test_a_study_keeps_its_runs_and_says_which_release_made_each(enter, release):
    enter(release)
    before, study = read_study_file(Path("study")), Path("study.toml")
    study.write_text("seed = [0, 1]\n" + study.read_text().partition("\n")[2])
    command("study", study, "--workers", 0, "--out", "study")
    after = read_study_file(Path("study"))
    assert [cell["run"] for cell in after["cells"]][: len(before["cells"])] == [c["run"] for c in before["cells"]]
    assert holds(after["results"], before["results"]) and len(after["results"]) == 2
    with Path("study/tables/releases.csv").open(newline="") as file:
        assert [row["release"] for row in csv.DictReader(file)] == [RELEASES[release], RELEASE]


def test_an_edited_study_does_not_take_an_old_run_for_its_own(enter, capsys):
    enter("0671555")
    study = Path("study.toml")
    study.write_text(study.read_text().replace("width = 16, depth", "width = 17, depth"))
    command("study", study, "--dry-run", "--out", "study")
    assert "To do: 2 runs" in " ".join(capsys.readouterr().out.split())


def test_an_old_model_with_damaged_facts_is_named(enter):
    enter("0671555")
    with safe_open(path := "finished/model.safetensors", "pt") as file:
        header = file.metadata()["metamodel"]
    for key in ("band_scales", "structure"):
        save_file(load_file(path), "damaged", {"metamodel": header.replace(f'"{key}": [', '"other": [')})
        with pytest.raises(metamodel.MetamodelError, match="damaged is damaged"):
            metamodel.load("damaged")


def test_a_program_that_follows_the_manual_runs(enter):
    enter("0671555")
    found = runpy.run_path("program.py")
    assert found["dynamics"].motor_map.diagonal().sign().tolist() == [1, -1]
    assert found["step"].next_obs.tolist() == pytest.approx([0.2, -0.2], abs=0.05)
    assert [action.shape for action in found["actions"]] == [(2,)] * 6
    assert results("scored")["rows"] and results("judged")["predictions"] and metamodel.load("tuned").config.start
