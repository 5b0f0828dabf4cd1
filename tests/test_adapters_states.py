"""The adapters on models with history and exogenous inputs."""

from functools import partial

import numpy as np
import pytest
import torch
from pytest import approx
from test_adapters_planners import AGENTS

import metamodel
from metamodel import MetamodelError
from metamodel.adapters.gymnasium import ModelEnv
from metamodel.adapters.states import Forecasting, next_state
from metamodel.adapters.unit_actions import UnitActions
from metamodel.data.history import Layout
from metamodel.planners import Step

LIBRARIES = ["mbrl-CEM", "pytorch-mppi", "torchrl"]


class Late:
    """A command moves it one step late, and so does a wind, if any, at once. It should stay at `goal`."""

    action_low, action_high, members = torch.tensor([-1.0]), torch.tensor([1.0]), None

    def __init__(self, exogenous=0, goal=0.0):
        self.layout, self.goal = Layout(1, 1, exogenous, history=1), goal
        self.obs_size = self.layout.size

    def state(self, obs):
        return self.layout.at_rest(obs, torch.zeros(1))

    def step(self, obs, action, exogenous=None):
        wind = obs[..., 1 : self.layout.present]
        place = obs[..., :1] + obs[..., -1:] + wind.sum(-1, keepdim=True)
        readings, reward = torch.cat([place, wind if exogenous is None else exogenous], -1), place[..., 0] - self.goal
        return Step(self.layout.shifted(obs, action, readings), -reward.abs(), reward.isnan(), 0 * reward)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Barely trained: only its states matter."""
    rng, tasks = np.random.default_rng(0), []
    for _ in range(3):
        action, wind = rng.uniform(3, 5, (60, 1)), rng.normal(size=(60, 1))
        obs = rng.normal(size=(61, 2)) + np.vstack([[0], 5 * (action - 4)])
        tasks.append({"obs": obs[:-1], "action": action, "next_obs": obs[1:], "exogenous": wind, "reward": obs[1:, 0]})
    sizes = {"model": {"history": 2, "updates": 8, "probe_updates": 4}, "adapt": {"dyna_updates": 0}}
    sizes |= {"policy": {"updates": 8}, "imagination": {"updates": 2}}
    return metamodel.train(tmp_path_factory.mktemp("history"), data=tasks, preset="smoke", quiet=True, **sizes)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_planner_leans_into_a_wind_before_it_comes(library):
    def first_action(wind):
        torch.manual_seed(0)
        ahead = Forecasting(Late(exogenous=1), 3)
        return AGENTS[library](ahead)(ahead.with_forecast(np.zeros(5), [[0], [wind], [0]])).item()

    assert first_action(0.8) < -0.3 and first_action(-0.8) > 0.3


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_plan_from_a_bare_observation_still_knows_of_the_delay(library):
    from metamodel.adapters.torchrl import ModelEnv

    torch.manual_seed(0)
    make = AGENTS[library]
    make = partial(make, wrap=lambda env: ModelEnv(env.dynamics, [0.0])) if library == "torchrl" else make
    with pytest.warns(UserWarning, match="takes the system to be at rest"):
        assert make(Late(goal=-2.0))(np.zeros(1, np.float32)).item() < -0.3


@pytest.mark.parametrize(("start", "width"), [([5.0], 1), ([5.0, 5, 0], 3)])
def test_an_environment_shows_as_much_as_its_starts_have(start, width):
    from tensordict.nn import TensorDictModule
    from torchrl.envs import check_env_specs

    from metamodel.adapters import torchrl

    env, theirs = ModelEnv(Late(), start, 9), torchrl.ModelEnv(Late(), start)
    seen = np.array([env.reset()[0], *(env.step([1.0])[0] for _ in range(3))])
    assert seen[:, 0].tolist() == [5, 5, 6, 7] and seen.shape[1:] == env.observation_space.shape == (width,)
    check_env_specs(theirs)
    push = TensorDictModule(lambda observation: torch.ones(1), ["observation"], ["action"])
    assert theirs.rollout(4, push)["observation"].tolist() == seen.tolist()


def test_a_followed_state_is_that_of_the_whole_past_under_any_kind_of_action(model):
    dynamics, rng = model.condition(), np.random.default_rng(0)
    guided, unit = model.guided(dynamics), UnitActions(dynamics)
    obs, wind, asked = rng.normal(size=(4, 2)), rng.normal(size=(4, 1)), rng.uniform(-0.2, 0.2, (3, 1))
    for view, command in ((guided, guided.action), (unit, lambda state, action: unit.action(action))):
        state, sent = view.state(obs[0], wind[0]).numpy(), []
        for now, action in enumerate(asked):
            sent.append(command(state, action))
            state = next_state(view, state, action, obs[now + 1], wind[now + 1])
        past = {"obs": obs[:3], "exogenous": wind[:3], "action": np.array(sent)}
        assert state == approx(dynamics.state(obs[3], wind[3], past).numpy())


def test_every_adapter_steps_the_guided_model_through_its_forecast(model):
    from metamodel.adapters import mbrl, pytorch_mppi, stable_baselines3, torchrl

    guided = model.guided(model.condition())
    ahead, still = Forecasting(guided, 2), np.zeros((1, 1), np.float32)
    start = ahead.with_forecast(guided.state([0, 0], [9]), [[1], [2], [3], [4]])
    vector, sampling = stable_baselines3.ModelVecEnv(ahead, start, 9, 1, sample=True), mbrl.ModelEnv(ahead)
    vector.reset()
    held, sampled = sampling.reset(start[None]), []
    for _ in range(3):
        obs, *_, held = sampling.step(still, held, sample=True)
        sampled.append(obs[0])
    paths = [
        np.array(sampled),
        np.array([vector.step(still)[0][0] for _ in range(3)]),
        pytorch_mppi.MPPI(ahead).get_rollouts(start, U=torch.zeros(3, 1))[0],
        torchrl.ModelEnv(ahead, start).rollout(3, lambda observation: torch.zeros(1))["next", "observation"],
    ]
    for path in paths:  # the wind now, and one step ago
        assert path[:, [2, 5]].tolist() == [[2, 1], [3, 2], [3, 3]]


def test_what_does_not_fit_is_named(model):
    dynamics = model.condition()
    with pytest.raises(MetamodelError, match="exogenous is missing"):
        ModelEnv(dynamics, [0, 0], 5)
    with pytest.raises(MetamodelError, match=r"exogenous must be \[\.\.\., rows, 1\], not \[4, 2\]"):
        Forecasting(dynamics, 2).with_forecast(np.zeros(dynamics.obs_size), np.zeros((4, 2)))
    with pytest.raises(MetamodelError, match="nothing to forecast"):
        Forecasting(Late(), 2)
