"""Plants with dead time, hidden state, exogenous inputs, goals and limits: on the tutorial's tanks, and on toys."""

import runpy
import subprocess
import sys
import warnings
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from doc_blocks import ROOT, run_page
from filelock import FileLock
from pytest import approx
from small_runs import results
from tiny import with_settings

import metamodel
from metamodel import MetamodelError
from metamodel.config import Config
from metamodel.config_files import overlay
from metamodel.data.arrays import logs_from_arrays
from metamodel.data.history import Layout
from metamodel.planners.gradient import _solve
from metamodel.run.folder import Run
from metamodel.train.history import choose_history

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")

TANKS = runpy.run_path(str(ROOT / "examples" / "tanks.py"))
FAMILIAR, (QUICK, _, LATE) = TANKS["IN_RANGE"][0], TANKS["OUT_OF_RANGE"]
LIMITS = {"temperature": (None, 60)}
SMALL = """[model]
probe_updates = 300
updates = 700
width = 32
depth = 2
rows_per_task = 16
[policy]
updates = 300
learner = { width = 32 }
[imagination]
rollouts = 84
horizon = 12
discount = 0.9
[adapt]
dyna_updates = 130
[tasks]
validation_count = 2
[columns]"""


@pytest.fixture(scope="module")
def tutorial(shared_folder):
    folder = shared_folder / "tanks"
    changes = {"python examples/": f"python {ROOT}/examples/", '"examples"': repr(str(ROOT / "examples"))}
    with FileLock(shared_folder / "tanks.lock"):
        folder.mkdir(exist_ok=True)
        changes |= {"[columns]": SMALL, "--out runs": "--workers 0 --out runs"}
        return run_page("docs/tutorial.md", folder, changes) | {"folder": folder}


@pytest.fixture(scope="module")
def model(tutorial):
    return with_settings(tutorial["model"], dyna_updates=0)


def context(unit=FAMILIAR, rows=300, seed=1):
    log = {name: column[:, None] for name, column in TANKS["logged"](unit, seed, rows + 1).items()}
    readings = {"obs": log["temperature"][:-1], "next_obs": log["temperature"][1:]}
    return readings | {"action": log["heater"][:-1], "exogenous": log["ambient"][:-1]}


def tracking(obs, action, next_obs, goal):
    return -(next_obs - goal).square().sum(-1)


def trial(agent, goals, unit=FAMILIAR, preview=1, draught=0.0):
    """The true temperatures. A `draught` is cold that the agent's thermometer in the room does not feel."""
    step = iter(range(len(goals)))

    def control(temperature, ambient, _):
        goal = {"goal": goals[next(step) :][:preview, None]} if agent.objective.has_goal else {}
        return agent.act([temperature], exogenous=[ambient + draught], **goal)[0]

    return TANKS["run"](unit, control, goals)["true"]


def test_the_tutorials_agent_beats_its_pi_controller_within_the_limit(tutorial):
    error = {name: abs(log["true"] - TANKS["GOALS"]).mean() for name, log in tutorial["trials"].items()}
    assert error["agent"] < 0.8 * error["PI"]
    assert tutorial["trials"]["agent"]["true"].max() < 60
    assert (tutorial["folder"] / "tanks.png").stat().st_size


def test_the_exported_policy_takes_the_same_actions_without_torch(tutorial):
    agent, log = tutorial["agent"], tutorial["exported"]
    assert (
        abs(log["true"] - TANKS["GOALS"])[np.arange(240) % 60 >= 40].mean() < 3
    )  # holding one temperature errs by 5.5
    history, policy = agent.dynamics.layout.history, agent.policy
    columns = {"obs": "temperature", "action": "heater", "exogenous": "ambient"}
    for now in (history, 70, 200):
        past = {name: log[column][now - history : now, None] for name, column in columns.items()}
        state = agent.dynamics.state(log["temperature"][now, None], log["ambient"][now, None], past)
        assert policy(state, torch.tensor([TANKS["GOALS"][now]]).float()).item() == approx(log["heater"][now], abs=1e-3)
    alone = "import sys, onnxruntime; onnxruntime.InferenceSession('controller.onnx'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", alone], cwd=tutorial["folder"]).strip() == b"False"


def test_every_task_reaches_the_model_and_the_verdict_is_on_unseen_ones(tutorial):
    stored = results(tutorial["folder"] / "runs/tanks")
    assert tutorial["model"].memory.task_count == len(stored["tasks"]["train"]["coordinates"]) == 12
    judged = stored["predictions"]["held_out"]["tasks"].values()
    assert len(judged) == 2 and not any(own["trained_on"] for own in judged)
    for errors in (own["rms"]["20"] for own in judged):
        assert max(errors["model"][0], errors["arx"][0]) < 0.3 * errors["linear_ridge"][0]


@pytest.mark.parametrize("unit", [FAMILIAR, LATE], ids=["familiar", "later than any in training"])
def test_twenty_steps_are_predicted_from_the_past_and_a_forecast(model, unit):
    dynamics, new = model.condition(**context(unit)), context(unit, seed=2)
    starts = np.arange(20, 280, 10)
    ahead, behind = starts[:, None] + np.arange(20), starts[:, None] + np.arange(-20, 0)
    past = {name: new[name][behind] for name in ("obs", "action", "exogenous")}

    def error(**given):
        path = dynamics.rollout(new["obs"][starts], new["action"][ahead], **given)
        return np.sqrt(np.mean((path.mean[:, -1].numpy() - new["next_obs"][starts + 19]) ** 2))

    forecast = new["exogenous"][ahead]
    known = error(exogenous=forecast, past=past)
    assert known < 1
    assert 1.3 * known < min(error(exogenous=forecast[:, :1], past=past), error(exogenous=forecast))


def test_old_entries_shift_exactly_and_are_not_predicted(model):
    dynamics = model.condition(**context())
    state = dynamics.state(
        [50.0], [11.0], {"obs": [[48.0], [49.0]], "action": [[0.1], [0.2]], "exogenous": [[9], [10]]}
    )
    assert state[:11].tolist() == approx([50, 11, 49, 10, 0.2, 48, 9, 0.1, 48, 9, 0.1])
    after = dynamics.step(state, [0.7], sample=True, exogenous=[12.0]).next_obs
    assert after[1:5].tolist() == approx([12, 50, 11, 0.7]) and torch.equal(after[5:], state[2:-3])
    assert dynamics.step(state, [0.7]).next_obs[1] == 11
    assert dynamics.predict(state, [0.7]).mean.shape == (2,)


def test_with_no_past_it_has_rested(model):
    holding = TANKS["holding_heat"](50, 12) / FAMILIAR.power
    dynamics = model.condition(**context())
    assert dynamics.layout.last_action(dynamics.state([50.0], [12.0])).item() == approx(holding, abs=0.03)
    assert dynamics.rollout([50.0], [[holding]] * 20, exogenous=[12.0]).mean.numpy() == approx(50, abs=0.5)


def test_a_tank_far_quicker_than_any_in_training_is_predicted_beyond_its_context(model):
    dynamics = model.condition(**context(QUICK, seed=3))
    for heater in (0.0, 0.7, 1.0):
        real = TANKS["run"](QUICK, lambda *_, heater=heater: heater, np.zeros(12))
        path = dynamics.rollout([42.0], [[heater]] * 12, exogenous=real["ambient"][:, None])
        assert path.mean[:, 0].numpy() - 42 == approx(real["true"] - 42, rel=0.1, abs=1)


def test_a_disturbance_that_lasts_leaves_no_offset(model, monkeypatch):
    def offset():
        agent = model.agent(model.condition(**context()), reward=tracking)
        return abs((trial(agent, np.full(90, 45.0), draught=15) - 45)[-25:].mean())

    assert offset() < 0.2
    monkeypatch.setattr("metamodel.adapt.control.WINDOW", 0)
    assert offset() > 0.6


def test_a_preview_of_the_goal_is_used(model):
    goals, dynamics = np.repeat([42.0, 48.0], 18), model.condition(**context())
    blind, told = (abs(trial(model.agent(dynamics, reward=tracking), goals, preview=n) - goals).sum() for n in (1, 30))
    assert told < 0.5 * blind


@pytest.mark.parametrize("planner", [None, "guided"])
def test_a_set_point_that_changes_inside_the_reward_is_followed(tutorial, planner):
    model, aim = with_settings(tutorial["model"], dyna_updates=3), {"at": 42.0}
    agent = model.agent(model.condition(**context()), planner, reward=lambda o, a, n: -(n[..., 0] - aim["at"]).abs())
    aim["at"] = 50.0
    assert trial(agent, np.zeros(40))[-10:].mean() == approx(50, abs=0.7)


@pytest.mark.parametrize("planner", [None, "mpc"])
def test_a_limit_holds_against_the_goal(model, planner):
    agent = model.agent(model.condition(**context()), planner, reward=tracking, limits={0: (None, 50)})
    with warnings.catch_warnings(action="error", category=metamodel.LimitWarning):
        temperatures = trial(agent, np.full(50, 58.0))
    assert 48 < temperatures[-10:].mean() < temperatures.max() < 50


@pytest.mark.parametrize(
    "reward",
    [lambda obs, action, next_obs: -(next_obs - 65).square().sum(-1), lambda obs, action, next_obs: next_obs.sum(-1)],
    ids=["a set point beyond it", "the warmer the better"],
)
def test_a_limit_is_ridden_through_dead_time_with_a_steady_hand(model, reward):
    agent = model.agent(model.condition(**context(LATE)), reward=reward, limits=LIMITS)
    log = TANKS["run"](LATE, lambda obs, ambient, _: agent.act([obs], exogenous=[ambient])[0], np.zeros(70))
    assert 56 < log["true"][30:].mean() < log["true"].max() < 60
    assert abs(np.diff(log["heater"][30:])).mean() < 0.18  # with all of the margin held firmly, over 0.3


def test_a_model_with_very_wide_bands_creeps_and_does_not_flee_from_a_limit(model):
    unsure = replace(model, world=deepcopy(model.world))
    unsure.world.band_scales[1:] *= 50
    agents = (each.agent(each.condition(**context()), reward=tracking, limits=LIMITS) for each in (model, unsure))
    bold, shy = (trial(agent, np.full(30, 50.0)) for agent in agents)
    assert shy[-1] > 42.5 and shy[12] < bold[12] - 2


@pytest.mark.parametrize("rows", [0, 20])
def test_a_limit_holds_on_an_unfamiliar_tank_with_little_or_no_context(model, rows):
    dynamics = model.condition(**context(QUICK, rows)) if rows else None
    agent, last = model.agent(dynamics, reward=tracking, limits=LIMITS), []

    def control(temperature, ambient, goal):
        if last:
            agent.observe(*last, None, [temperature])
        last[:] = [temperature], agent.act([temperature], goal=[goal], exogenous=[ambient])
        return last[1][0]

    with warnings.catch_warnings(action="ignore", category=metamodel.LimitWarning):
        assert 50 < TANKS["run"](QUICK, control, np.full(70, 59.5))["true"].max() < 60


def test_a_reward_with_no_slope_is_pursued(model):
    agent = model.agent(model.condition(**context()), reward=lambda o, a, n: ((n - 52).abs() < 1).float().sum(-1))
    assert trial(agent, np.zeros(50))[-15:] == approx(52, abs=1.3)


def test_an_exported_policy_holds_its_limit_against_any_goal_and_bridges_a_missing_reading(tutorial):
    import onnxruntime

    session = onnxruntime.InferenceSession(tutorial["folder"] / "controller.onnx")
    memory = [np.tile([42.0, 12.0, 0.3], (session.get_inputs()[-1].shape[0], 1))]

    def control(temperature, ambient, goal):
        reading = np.nan if len(memory) % 10 == 0 else temperature
        inputs = {"obs": [reading], "exogenous": [ambient], "goal": [goal], "past": memory[-1]}
        action, past = session.run(None, {name: np.float32(value) for name, value in inputs.items()})
        memory.append(past)
        return action[0]

    assert 54 < TANKS["run"](LATE, control, np.full(150, 80.0))["true"].max() < 60
    assert np.isfinite(memory).all() and memory[10][-1, 0] == memory[10][-2, 0]


def test_a_policy_that_oversteps_its_limit_in_the_model_is_not_exported(tutorial, tmp_path):
    model = with_settings(tutorial["model"], dyna_updates=1)
    agent = model.agent(model.condition(**context()), reward=lambda o, a, n: n.sum(-1), limits={0: (None, 30)})
    with pytest.raises(MetamodelError, match="does not keep within the limits"):
        agent.export(tmp_path / "controller.onnx")
    assert not [*tmp_path.iterdir()]


def test_a_sensor_that_freezes_for_a_while_costs_no_experience(model):
    agent, rows = model.agent(model.condition(**context(rows=1000)), reward=tracking), context(rows=110, seed=2)
    rows["obs"][55:80] = rows["next_obs"][54:79] = rows["obs"][55]
    for obs, next_obs, action, ambient in zip(*rows.values(), strict=True):
        agent.observe(obs, action, None, next_obs, exogenous=ambient)
    assert agent.dynamics.context.size > 1000


def test_a_limit_that_cannot_hold_is_overstepped_least_with_a_warning(model):
    limits = {"Temperature": (None, 35), "heater": (0.1, 0.8)}
    agent = model.agent(model.condition(**context()), reward=tracking, limits=limits)
    with pytest.warns(metamodel.LimitWarning):
        assert agent.act([42.0], goal=[58.0], exogenous=[12.0]) == approx(0.1, abs=1e-3)


def test_the_reward_is_passed_the_last_action_and_the_exogenous_inputs(model):
    def creeping(obs, action, next_obs, last_action, exogenous):
        return -(action - last_action - exogenous / 1000).square().sum(-1)

    agent = model.agent(model.condition(**context()), reward=creeping)
    commands = [agent.act([42.0], exogenous=[10.0])[0] for _ in range(5)]
    assert np.diff(commands) == approx(0.008, abs=0.002)  # less the planner's own cost on moves


def test_a_goals_default_holds_until_one_is_given(model):
    agent = model.agent(model.condition(**context()), reward=lambda o, a, n, goal=30: -(n - goal).abs().sum(-1))
    assert agent.act([42.0], exogenous=[12.0]) < 0.1 < 0.5 < agent.act([42.0], goal=55, exogenous=[12.0])


def test_a_reward_in_numpy_is_planned_for(model):
    def in_numpy(obs, action, next_obs, goal):
        return torch.from_numpy(-((next_obs.numpy() - goal.numpy()) ** 2).sum(-1))

    agent = model.agent(model.condition(**context()), reward=in_numpy)
    assert trial(agent, np.full(30, 46.0))[-8:].mean() == approx(46, abs=0.3)


def test_an_agent_learns_a_unit_by_watching_and_goes_on_when_saved(model, tmp_path):
    agent, rows = model.agent(reward=tracking, limits=LIMITS), context(LATE, 200)
    assert not agent.dynamics.explains_context
    for obs, next_obs, action, ambient in zip(*rows.values(), strict=True):
        agent.observe(obs, action, None, next_obs, exogenous=ambient)
    assert agent.dynamics.explains_context
    given = {"goal": [50.0], "exogenous": [12.0]}
    action = agent.act(rows["next_obs"][-1], **given)
    agent.save(tmp_path / "agent.safetensors")
    both = agent, metamodel.load_agent(tmp_path / "agent.safetensors", reward=tracking)
    for each in both:
        each.observe(rows["next_obs"][-1], action, None, rows["next_obs"][-1])
    assert np.array_equal(*(each.act(rows["next_obs"][-1], **given) for each in both))
    agent.reset()
    assert agent.pilot.recent.state is None


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m, a: a.act([42.0], goal=[50.0], exogenous=np.ones((5, 2))), r"exogenous must be \[1\] for now"),
        (lambda m, a: a.act([42.0], goal=[50.0]), "exogenous inputs .* none were given"),
        (lambda m, a: a.act([42.0], exogenous=[12.0]), "names a goal"),
        (lambda m, a: a.act([42.0], goal=[np.nan], exogenous=[12.0]), "goal must be finite"),
        (lambda m, a: a.act([42.0], goal=[44.0] * 5 + [58.0] * 9, exogenous=[12.0]), r"preview as \[steps, 1\]"),
        (lambda m, a: m.agent(reward=tracking, limits={0: (np.ones(24), None)}), "each one number or None"),
        (lambda m, a: m.condition(*np.broadcast_to(0.0, (4, 12_000_000, 1))), "at most .* rows, not 12,000,000"),
        (lambda m, a: a.observe([42.0], [0.5], None, [42.0]), "exogenous inputs .* none were given"),
        (lambda m, a: a.export("controller.onnx"), "has been given none"),
        (lambda m, a: m.agent(reward=tracking, limits={"pressure": (0, 1)}), "'pressure', which is not a column"),
        (lambda m, a: m.agent(reward=tracking, limits={"ambient": (0, 1)}), "is exogenous"),
        (lambda m, a: m.agent(reward=tracking, limits={0: (60, 50)}), r"must be \(low, high\)"),
        (lambda m, a: m.agent(reward=lambda o, a, n: n[..., 0]).act([42.0], [50.0], [12.0]), "a reward that names it"),
        (lambda m, a: m.condition(**context(rows=3)), "history of .* steps needs episodes"),
        (lambda m, a: m.condition(**context() | {"exogenous": None}), "none were given"),
        (lambda m, a: a.dynamics.rollout([42.0], np.ones((5, 1))), "exogenous is missing"),
        (lambda m, a: a.dynamics.rollout([42.0], np.ones((5, 1)), exogenous=np.ones((5, 2))), "exogenous must be"),
    ],
)
def test_a_mistake_is_named(model, call, cause):
    with pytest.raises(MetamodelError, match=cause):
        call(model, model.agent(reward=tracking))


def delayed(delay, gain=1.0, steps=1500):
    """x' = 0.8 x + gain * an earlier action."""
    rng = np.random.default_rng(int(10 * gain))
    action, path = rng.uniform(-1, 1, (steps + delay, 1)), [np.zeros(1)]
    for earlier in action[:steps]:
        path.append(0.8 * path[-1] + gain * earlier + 0.01 * rng.normal())
    return {"obs": np.array(path[:-1]), "action": action[delay:], "next_obs": np.array(path[1:])}


@pytest.mark.parametrize(("delay", "history"), [(0, 0), (3, 12)])
def test_auto_takes_a_generous_history_where_any_is_needed(tmp_path, delay, history):
    run = Run(tmp_path, overlay(Config(), {"model": {"probe_updates": 250}}), quiet=True)
    assert choose_history(run, logs_from_arrays([delayed(delay, gain) for gain in (0.8, 1.2)])) == history
    assert f"history: {history} past steps" in (tmp_path / "log.txt").read_text()


def test_states_never_reach_across_episodes():
    numbers = np.arange(10.0)[:, None]
    rows = {"obs": numbers, "action": -numbers, "next_obs": numbers + 1, "truncated": numbers[:, 0] == 4}
    states = Layout(1, 1, history=2).states(logs_from_arrays([rows]).data)
    assert states.obs[:, 0].tolist() == [1, 2, 3, 4, 6, 7, 8, 9]
    assert states.obs[4:6].tolist() == [[6, 5, -5, 5, -5], [7, 6, -6, 5, -5]]
    assert torch.equal(states.next_obs[4:-1], states.obs[5:])


def test_the_first_move_has_its_cost_without_history(tmp_path):
    brief = {"policy": {"updates": 8}, "tasks": {"validation_count": 2}, "quiet": True}
    model = metamodel.train(tmp_path, data=[delayed(0)], model={"history": 0, "updates": 150, "width": 8}, **brief)

    def gentle(obs, action, next_obs, last_action):
        return (next_obs - 1000 * (action - last_action).square()).sum(-1)

    assert model.agent(reward=gentle).act([-3.0]) == approx(-0.6, abs=0.2)  # that command holds it there


def test_one_systems_logs_are_enough(tmp_path):
    sizes = {"history": 2, "updates": 200, "width": 16, "depth": 1}
    brief = {"policy": {"updates": 8}, "tasks": {"validation_count": 2}, "quiet": True}
    model = metamodel.train(tmp_path, data=[delayed(2)], model=sizes, **brief)
    (name, scores), *others = results(tmp_path)["predictions"]["held_out"]["tasks"].items()
    assert "last fifth" in name and not others and not scores["trained_on"]
    assert scores["rms"]["6"]["model"][0] < 0.1 * scores["rms"]["6"]["no_change"][0]
    agent, x, queue = model.agent(reward=tracking), 0.0, [0.0, 0.0]
    for _ in range(15):
        queue.append(agent.act([x], goal=[2.0])[0])
        x = 0.8 * x + queue.pop(0)
    assert x == approx(2, abs=0.1)


def test_the_quadratic_programme_meets_its_optimality_conditions():
    generator = torch.Generator().manual_seed(0)
    root, rows, slope, room = (torch.randn(shape, generator=generator).double() for shape in ((5, 5), (9, 5), 5, 9))
    curvature, prices = root @ root.T + 0.1 * torch.eye(5), torch.full((9,), 50.0).double()
    x = _solve(curvature, slope, rows, room, prices)
    overstep = (rows @ x - room).relu()
    assert overstep.any() and not overstep.all()
    assert (curvature @ x - slope + rows.T @ (prices * overstep)).abs().max() < 1e-6


def test_a_family_with_delay_and_a_hidden_column_runs_from_end_to_end(tmp_path, monkeypatch):
    source = "from metamodel.envs import *\nLate = with_delay(with_hidden_columns('point_goal', [1]), 1)"
    (tmp_path / "late_points.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"collect": {"steps": 1200, "oracle_steps": 100, "ood_oracle_steps": 100}, "model": {"history": 2}}
    settings |= {"tasks": {"test_count": 2}, "evaluation": {"planners": ["policy"]}, "adapt": {"dyna_updates": 1}}
    model = metamodel.train(tmp_path / "run", env="late_points:Late", preset="smoke", quiet=True, **settings)
    assert model.world.domain.layout == Layout(1, 2, history=2)
    assert {row["condition"] for row in results(tmp_path / "run")["rows"]} >= {"iid", "task_ood", "few_shot_0"}
    assert model.condition().rollout([0.0], [[1.0, 0.0]] * 2).mean[:, 0].tolist() == approx([0, 0.2], abs=0.06)
