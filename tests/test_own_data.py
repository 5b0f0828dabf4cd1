"""Training on a user's logs, end to end. The readers have their own tests."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from doc_blocks import run_page
from small_runs import POINT, SIZE, SMALL, command, outcome, refusal, results
from tiny import point_context

import metamodel
from metamodel.config_files import build_config, read_table
from metamodel.data.arrays import logs_from_arrays
from metamodel.envs.point import PointGoal
from metamodel.run.held_out import held_out_places, hold_out
from metamodel.run.memory import check_memory

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")

GOALS = [(-0.9, 0.1), (-0.5, -0.8), (0.0, 0.9), (0.2, -0.3), (0.4, 0.6)]
# A state in micrometres and kilometres, far from zero; forces in the hundreds; rewards in the billions.
OBS_SCALE, OBS_SHIFT, REWARD_SCALE = np.array([1e6, 1e-3]), np.array([5e6, 0.0]), 1e9
ACTION_SCALE, ACTION_SHIFT = np.array([200, 0.01]), np.array([300, 0.0])


def logged(goal, episodes=4, first_seed=0):
    played = [point_context(goal, first_seed + episode) for episode in range(episodes)]
    return {key: np.concatenate([episode[key] for episode in played]) for key in played[0]}


def in_wild_units(task):
    return {
        "obs": task["obs"] * OBS_SCALE + OBS_SHIFT,
        "action": task["action"] * ACTION_SCALE + ACTION_SHIFT,
        "reward": task["reward"] * REWARD_SCALE,
        "next_obs": task["next_obs"] * OBS_SCALE + OBS_SHIFT,
    }


def write(folder, tasks):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, task in enumerate(tasks):
        np.savez(Path(folder, f"task {index}.npz"), **task)


@pytest.fixture(scope="module")
def tasks():
    """Of unequal length."""
    return [logged(goal, 4 + index, 10 * index) for index, goal in enumerate(GOALS)]


def briefly_trained(folder, data):
    # SOAP amplifies rounding errors, which differ with the units.
    model = {"structure": "concatenated", "optimiser": "adam", "updates": 150, "precision": "float32"}
    model |= {"depth": 1, "learning_rate": 0.01}
    return metamodel.train(folder, data=data, preset="smoke", quiet=True, model=model, policy={"updates": 12})


@pytest.fixture(scope="module")
def wild_model(tasks, tmp_path_factory):
    return briefly_trained(tmp_path_factory.mktemp("wild"), [*map(in_wild_units, tasks)])


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_docs_example(tmp_path):
    page = run_page("docs/your-data.md", tmp_path)
    context = page["context"]
    error = page["dynamics"].step(context["obs"], context["action"]).next_obs.numpy() - context["next_obs"]
    assert np.square(error).mean() < 0.1 * np.square(context["next_obs"] - context["obs"]).mean()


def test_files_and_arrays_train_the_same_model_without_an_environment(tasks, capsys):
    write("mes données", tasks)
    Path("mes données/dataset.json").write_text('{"robot": "ours"}')
    command("train", "--data", "mes données", *SIZE)
    run = Path("runs/mes données")
    assert "held_out" in capsys.readouterr().out and (run / "report.html").exists()
    assert results(run)["rows"] == [] and results(run)["model"]["held_out"]["error"] > 0
    assert len(results(run)["tasks"]["train"]["coordinates"]) == 5
    assert "without --env" in refusal("evaluate", run)

    metamodel.train("from arrays", data=tasks, quiet=True, **read_table(SMALL))
    outcomes = [outcome(folder) for folder in ("from arrays", run)]
    for scores in (each["results"]["predictions"]["held_out"] for each in outcomes):
        scores["tasks"] = [*scores["tasks"].values()]  # their names are those of the files
    assert outcomes[0] == outcomes[1]

    write("mes données", [tasks[1]])
    assert "has changed since the run" in refusal("train", "--data", "mes données", *SIZE)


@pytest.mark.draws
def test_two_tiny_tasks_are_enough_and_the_path_is_relative_to_the_config(tasks):
    write("project/logs", [{key: column[:8] for key, column in task.items()} for task in tasks[:2]])
    Path("project/run.toml").write_text('data = "logs"\n' + SMALL.read_text())
    command("train", "--config", "project/run.toml")
    assert results("runs/logs")["model"] == {} and metamodel.load("runs/logs").memory.task_count == 2


def test_with_an_environment_the_users_logs_are_learned_and_scored(tasks, monkeypatch):
    monkeypatch.setattr(PointGoal, "released_columns", (1, 0))
    padded = [task | {key: np.pad(task[key], [(0, 0), (1, 0)]) for key in ("obs", "next_obs")} for task in tasks]
    write("logs", padded)
    command("train", "--data", "logs", *POINT, "--out", "run")
    assert {row["condition"] for row in results("run")["rows"]} >= {"iid", "behavior_ood", "task_ood"}
    memory = metamodel.load("run").memory
    assert memory.task_count == len(tasks)
    assert np.isin(memory.task(0).obs.numpy(), tasks[0]["obs"]).all()


def test_bad_data_is_refused_before_any_work(tasks):
    write("logs", tasks)
    assert "obs has 2 columns, but the environment has 11" in refusal(
        "train", "--data", "logs", "--env", "hopper_param"
    )
    write("logs", [task | {"action": task["action"][:, :1]} for task in tasks])
    assert "are (2, 1) wide, and point_goal's (2, 2)" in refusal("train", "--data", "logs", *POINT)
    write("logs", [tasks[0] | {"reward": tasks[0]["reward"] * np.nan}])
    assert "task 0.npz: reward holds NaN" in refusal("train", "--data", "logs")
    with pytest.raises(metamodel.MetamodelError, match="history of 900 steps"):
        metamodel.train("runs/one", data=tasks, model={"history": 900})
    write("logs", tasks), write("logs/more", tasks[:1])
    assert "task 0.npz lies in a folder below" in refusal("train", "--data", "logs")
    assert not Path("runs").exists()


def test_what_cannot_fit_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr("metamodel.run.memory.memory_limit", lambda: 2e9)
    check_memory(build_config(), 200, 2)
    with pytest.raises(metamodel.MetamodelError, match=r"model\.width = 10,000 needs at least .* there are 2\.0 GB"):
        check_memory(build_config({"model": {"width": 10_000}}), 200, 2)
    monkeypatch.setattr("metamodel.run.sources.logs_from_arrays", lambda _: torch.empty(2**60, dtype=torch.int8))
    with pytest.raises(metamodel.MetamodelError, match="reading the data needs more memory"):
        metamodel.train("run", data=[{}])


@pytest.mark.parametrize("seed", range(4))
def test_holding_out_loses_and_repeats_no_task(tasks, seed):
    every, kept, held = hold_out(logs_from_arrays(tasks), "abcde", seed)
    assert (kept.task_count, len(held)) == (4, 1)
    for parts in ([*kept.tasks(), *held.values()], every.tasks()):
        by_size = sorted(parts, key=lambda task: task.size)
        torch.testing.assert_close(by_size, logs_from_arrays(tasks).tasks(), rtol=0, atol=0)


def test_few_of_very_many_tasks_are_held_out():
    assert [len(held_out_places(tasks, 0)) for tasks in (2, 3, 50, 2000)] == [0, 1, 10, 20]


def test_units_change_nothing_that_is_learned(tasks, wild_model):
    context, probe = logged(GOALS[0], 2, 100), logged(GOALS[0], 2, 200)
    plain = briefly_trained("plain", tasks).condition(**context).step(probe["obs"], probe["action"])
    assert np.square(plain.next_obs.numpy() - probe["next_obs"]).mean() < 0.2 * (probe["next_obs"] - probe["obs"]).var()
    wild_probe = in_wild_units(probe)
    wild = wild_model.condition(**in_wild_units(context)).step(wild_probe["obs"], wild_probe["action"])
    np.testing.assert_allclose((wild.next_obs.numpy() - OBS_SHIFT) / OBS_SCALE, plain.next_obs, atol=0.005)
    np.testing.assert_allclose(wild.reward / REWARD_SCALE, plain.reward, atol=0.02)


@pytest.mark.parametrize("planner", ["policy", "guided", "mpc"])
def test_agents_act_in_the_logs_own_range(tasks, wild_model, planner):
    task = in_wild_units(tasks[0])
    agent = wild_model.agent(wild_model.condition(**task), planner)
    agent.reset()
    actions = np.array([agent.act(obs) for obs in task["obs"][:3]])
    assert (abs(actions - ACTION_SHIFT) <= ACTION_SCALE).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: {"action": c["action"][:, :1]}, "action must be [T, 2], not [25, 1]"),
        (lambda c: {"obs": c["obs"][:, :1], "next_obs": c["next_obs"][:, :1]}, "obs must be [T, 2], not [25, 1]"),
        (lambda c: {"obs": c["obs"].T}, "obs has 2, action has 25"),
        (lambda c: {"reward": c["reward"][:-1]}, "reward has 24"),
        (lambda c: {"reward": c["reward"] * np.nan}, "reward holds NaN at row 0"),
        (lambda c: {key: column[None] for key, column in c.items()}, "not [1, 25, 2]"),
        (lambda c: {key: column[:0] for key, column in c.items()}, "is empty"),
    ],
)
def test_a_bad_context_is_named(wild_model, change, cause):
    context = in_wild_units(point_context())
    with pytest.raises(metamodel.MetamodelError, match=f"the context.*{re.escape(cause)}"):
        wild_model.condition(**context | change(context))


def test_intervals_hold_on_tasks_that_training_did_not_see():
    """The logs are so few that the model learns their noise by heart."""
    rng = np.random.default_rng(0)

    def log(wind, rows):
        obs, action, noise = rng.normal(size=(3, rows, 3))
        next_obs, ends = obs + 0.3 * (action + wind + noise), np.arange(rows) % 10 == 9
        return {"obs": obs, "action": action, "reward": next_obs[:, 0], "next_obs": next_obs, "truncated": ends}

    sizes = {"updates": 400, "width": 48, "depth": 2, "held_out": 0.25, "probe_updates": 100, "learning_rate": 0.01}
    data = [log(wind, 40) for wind in np.linspace(-1, 1, 10)]
    settings = {"model": sizes, "policy": {"updates": 4}, "tasks": {"validation_count": 10}}
    settings |= {"adapt": {"correct": False}}
    model = metamodel.train("run", data=data, preset="smoke", quiet=True, **settings)
    inside = []
    for wind in (-0.7, 0.05, 0.6):
        context, probe = log(wind, 10), log(wind, 500)
        predicted = model.condition(*list(context.values())[:4]).predict(probe["obs"], probe["action"])
        inside.append(np.abs(predicted.mean[:, :3].numpy() - probe["next_obs"]) < 1.645 * predicted.std[:, :3].numpy())
    assert model.world.interval_scale > 1.3
    assert np.mean(inside) == pytest.approx(0.9, abs=0.06)
