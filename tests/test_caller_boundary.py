"""Public calls: any input works or raises MetamodelError, no memory is shared, and the caller's torch state is safe."""

import io
import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from small_runs import POINT, SMALL, command, refusal, results
from tiny import point_context
from torch.autograd import forward_ad
from torch.testing import assert_close

import metamodel
from metamodel import MetamodelError, progress
from metamodel.adapters import gymnasium, mbrl, pytorch_mppi, torchrl
from metamodel.config_files import read_table
from metamodel.planners import MPC, SearchSettings
from metamodel.planners.networks import fast_dtype
from metamodel.report.exports import as_latex
from metamodel.report.tables import Sheet
from metamodel.workers import launcher, open_workers

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")

OBS, ACTION = [0.1, -0.1], [0.3, 0.2]
numbers = arrays(st.sampled_from([float, np.float32, int, bool]), array_shapes(min_dims=0, min_side=0, max_side=3))
anything = st.one_of(
    numbers,
    numbers.map(torch.tensor),
    numbers.map(np.ndarray.tolist),
    st.sampled_from([None, "", "1", b"1", 1j, {"obs": OBS}, (np.zeros(2), {}), [[1], [1, 2]], object(), -1, 2**70]),
    st.sampled_from([torch.zeros(2, requires_grad=True), torch.zeros(2).bfloat16(), torch.zeros(2).cfloat()]),
)
CALLS = {
    "condition": lambda model, _, x: model.condition(**point_context() | {"obs": x}),
    "condition on rewards": lambda model, _, x: model.condition([OBS], [ACTION], x, [OBS], x),
    "agent": lambda model, _, x: model.agent(x),
    "planner": lambda model, dynamics, x: model.agent(dynamics, x),
    "seed": lambda model, dynamics, x: model.agent(dynamics, seed=x),
    "policy": lambda model, dynamics, x: model.agent(dynamics, "policy").act(x),
    "mpc": lambda model, dynamics, x: model.agent(dynamics, "mpc").act(x),
    "own context": lambda model, _, x: model.agent().act(x),
    "observe": lambda model, _, x: model.agent().observe(OBS, x, 0, OBS),
    "observe a reward": lambda model, _, x: model.agent().observe(OBS, ACTION, x, OBS, x),
    "step": lambda _, dynamics, x: dynamics.step(x, ACTION),
    "member": lambda _, dynamics, x: dynamics.step(OBS, ACTION, member=x),
    "sample": lambda _, dynamics, x: dynamics.step(OBS, ACTION, sample=x, generator=x),
    "predict": lambda _, dynamics, x: dynamics.predict(OBS, x),
    "learn": lambda model, _, x: model.agent(planner="mpc").learn(x),
    "save": lambda model, _, x: model.agent().save(x) if x.__class__ is not str else 0,
    "load_agent": lambda _, __, x: metamodel.load_agent(x),
    "load": lambda _, __, x: metamodel.load(x),
    "device": lambda _, __, x: metamodel.load("hopper_param", device=x),
    "data": lambda _, __, x: metamodel.train("unused", data=x),
    "bounds": lambda _, dynamics, x: MPC(dynamics, x, [1, 1]),
    "settings": lambda _, dynamics, x: MPC(dynamics, [-1, -1], [1, 1], SearchSettings(plans=x)),
    "starts": lambda _, dynamics, x: gymnasium.ModelEnv(dynamics, x, 5),
    "max_steps": lambda _, dynamics, x: gymnasium.ModelEnv(dynamics, OBS, x),
    "dynamics": lambda _, __, x: gymnasium.ModelEnv(x, OBS, 5),
}


@pytest.mark.parametrize("call", CALLS)
def test_any_input_works_or_is_refused_in_our_words(point_model, point_dynamics, call):
    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(anything)
    def attempt(value):
        with suppress(MetamodelError):
            found = CALLS[call](point_model, point_dynamics, value)
            assert not isinstance(found, np.ndarray) or (np.abs(found) <= 1).all()

    attempt()


@pytest.mark.parametrize("obs", [[0.0], [0, np.nan], np.zeros((0, 2)), np.zeros((1, 1, 2)), (np.zeros(2), {})], ids=str)
@pytest.mark.parametrize("planner", ["policy", "mpc"])
def test_an_agent_refuses_what_is_no_observation(point_model, point_dynamics, planner, obs):
    with pytest.raises(MetamodelError, match="obs"):
        point_model.agent(point_dynamics, planner).act(obs)


def test_buffers_that_the_caller_reuses_change_nothing(point_model):
    context = {name: column.astype(np.float32) for name, column in point_context().items()}
    dynamics, agents = point_model.condition(**context), [point_model.agent() for _ in range(2)]
    buffers = [np.array(column[0]) for column in context.values()]
    for row in zip(*context.values(), strict=True):
        for buffer, value in zip(buffers, row, strict=True):
            buffer[...] = value
        agents[0].observe(*buffers), agents[1].observe(*row)
    assert torch.equal(*(agent.dynamics.z for agent in agents))

    context["obs"][:] = 0
    dynamics.action_high.mul_(9)
    assert dynamics.context.obs.all() and dynamics.action_high.tolist() == [1, 1]


@contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {"inference": torch.inference_mode, "autocast": lambda: torch.autocast("cpu"), "float64": doubles}


@pytest.mark.parametrize("state", STATES)
def test_the_callers_torch_state_changes_no_answer(point_run, point_model, point_dynamics, state):
    with STATES[state]():
        model = metamodel.load(point_run)
        dynamics = model.condition(**point_context())
        action = model.agent(dynamics).act(OBS)
        step = dynamics.step(OBS, ACTION)
        predicted = dynamics.predict(OBS, ACTION)
    assert_close((step, predicted), (point_dynamics.step(OBS, ACTION), point_dynamics.predict(OBS, ACTION)))
    assert_close(action, point_model.agent(point_dynamics).act(OBS))
    obs = torch.tensor(OBS, requires_grad=True)
    assert torch.autograd.grad(dynamics.step(obs, ACTION).reward, obs)[0].any()


def test_training_works_under_inference_mode(tmp_path):
    with torch.inference_mode():
        metamodel.train(tmp_path, env="point_goal", quiet=True, **read_table(SMALL))
    assert results(tmp_path)["rows"]


def test_what_is_done_to_the_dynamics_does_not_reach_the_model(point_model, point_dynamics):
    before, action = point_dynamics.step(OBS, ACTION).next_obs, point_model.agent(point_dynamics).act(OBS)
    doubled = point_model.condition(**point_context()).double()
    assert_close(doubled.step(OBS, ACTION).next_obs, before.double(), atol=5e-3, rtol=0)
    assert torch.autograd.gradcheck(
        lambda obs: doubled.step(obs, ACTION).reward, torch.tensor(OBS).double().requires_grad_()
    )
    assert_close(point_model.agent(doubled).act(OBS), action)
    point_model.condition().to("meta")
    assert_close(point_model.condition(**point_context()).step(OBS, ACTION).next_obs, before)


def test_every_mode_of_differentiation_agrees_on_many_rows(point_dynamics):
    obs, ones = torch.zeros(400, 2), torch.ones(400, 2)

    def moved(action):
        return point_dynamics.step(obs, action).next_obs

    with forward_ad.dual_level():
        slopes = [forward_ad.unpack_dual(moved(forward_ad.make_dual(0 * ones, ones))).tangent]
    slopes.append(torch.func.jvp(moved, (0 * ones,), (ones,))[1])
    slopes.append(torch.func.grad(lambda x: torch.vmap(moved)(x).sum())(0 * ones[None])[0])
    assert_close(slopes, [0.2 * ones] * 3, atol=0.04, rtol=0)


def test_without_torchs_private_query_the_precision_is_float32(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert fast_dtype.__wrapped__("cpu") == torch.float32


def test_one_row_of_mbrls_is_drawn_from_every_member_in_time(point_dynamics, monkeypatch):
    monkeypatch.setattr("metamodel.model.world.Gaussian.sample", lambda self, **_: self.mean)
    env, far = mbrl.ModelEnv(point_dynamics), np.full((1, 2), 4, np.float32)
    drawn = torch.tensor([env.step(np.zeros((1, 2)), env.reset(far), sample=True)[0][0].tolist() for _ in range(30)])
    members = point_dynamics.step(far[0], [0, 0], member="all").next_obs
    assert {*torch.cdist(drawn, members).argmin(1).tolist()} == {0, 1, 2}


def test_options_that_other_libraries_allow(point_dynamics):
    torchrl.ModelEnv(point_dynamics, OBS).set_seed(None)
    actions = []
    for is_told_the_step in (False, True):
        torch.manual_seed(0)
        actions.append(pytorch_mppi.MPPI(point_dynamics, step_dependent_dynamics=is_told_the_step).command(OBS))
    assert_close(*actions)
    env = gymnasium.ModelVectorEnv(point_dynamics, np.arange(200).reshape(100, 2), 5, 3)
    first, second = env.reset(seed=[1, 2, 1])[0], env.reset(seed=[None, 2, 3])[0]
    assert first[0, 0] == first[2, 0] != first[1, 0] == second[1, 0]


def test_latex_is_ascii():
    text = as_latex(Sheet("t", ["λ ≥ 1", "é 中"], 2, [], "±"))
    assert text.isascii() and r"\lambda" in text and r"\geq" in text


@pytest.mark.parametrize(
    "setting",
    [
        *("model.width", "model.members", "model.z_size", "model.context_rows", "policy.learner.batch"),
        *("policy.learner.width", "mpc.plans", "guided.horizon", "collect.steps", "collect.learner.batch"),
        "imagination.rollouts",
    ],
)
def test_a_size_that_cannot_fit_is_refused_by_name(setting, tmp_path):
    message = refusal("train", *POINT, "--set", f"{setting}=1e12", "--out", tmp_path / "run")
    assert f"{setting} = 1,000,000,000,000 needs at least" in message and not (tmp_path / "run").exists()


def test_a_device_that_cannot_work_is_refused():
    with pytest.raises(MetamodelError, match="'mps': only cpu and cuda"):
        metamodel.load("hopper_param", device="mps")


def test_on_windows_no_local_ray_is_started(monkeypatch):
    monkeypatch.setattr(launcher, "sys", type("Windows", (), {"platform": "win32"}))
    monkeypatch.setattr(launcher, "embedded", lambda *_: pytest.fail("Ray was about to start"))
    for start in (open_workers(2), launcher._private_home()):
        with pytest.raises(MetamodelError, match="on Windows"), start:
            pass


def test_a_stage_that_has_finished_nothing_says_so_and_goes_on(monkeypatch):
    monkeypatch.setattr(progress, "LINE_INTERVAL", 0.01)
    said, shown = threading.Event(), progress.Progress(quiet=True)
    shown.say = lambda message, on_screen=True: "still waiting" in message and said.set()
    with shown.stage("learning", 10, 5) as advance:
        advance(0)
        assert said.wait(60)
    assert "learning" in shown.seconds


def test_neither_the_log_nor_the_terminal_ends_a_run(tmp_path, monkeypatch):
    (tmp_path / "log.txt").mkdir()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    command("train", *POINT, "--out", tmp_path)
    sys.stdout.seek(0)
    assert "What the context was worth" in sys.stdout.read()
