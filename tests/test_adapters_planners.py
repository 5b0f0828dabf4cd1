"""Other libraries' planners on our model, and on hand-written ones whose best action is known."""

import importlib
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import point_return

import metamodel
from metamodel import MetamodelError
from metamodel.adapters.unit_actions import UnitActions
from metamodel.planners import MPC, SearchSettings, Step

HORIZON = 5
MBRL_OPTIMISERS = {
    "CEM": {"elite_ratio": 0.1, "alpha": 0.1, "return_mean_elites": True},
    "ICEM": {
        "elite_ratio": 0.1,
        "alpha": 0.1,
        "population_decay_factor": 1.25,
        "colored_noise_exponent": 2.0,
        "keep_elite_frac": 0.3,
    },
    "MPPI": {"gamma": 5.0, "sigma": 0.5, "beta": 0.9},
}


class Cliff:
    """A positive action pays 3 and ends the episode; any other pays 2. The observation counts steps."""

    obs_size, action_low, action_high = 1, torch.tensor([-1.0]), torch.tensor([1.0])

    def __init__(self, ends=True, jump=3.0, stay=2.0):
        self.ends, self.jump, self.stay = ends, jump, stay

    def step(self, obs, action):
        jumped = action[..., 0] > 0
        reward = torch.where(jumped, self.jump, self.stay)
        return Step(obs + 1, reward, jumped & self.ends, torch.zeros_like(reward))


class Cart:
    """It should go to 0.5. The middle of the first action's range holds it still, and the second never varied."""

    obs_size = 1

    def __init__(self, low, high):
        self.action_low, self.action_high = torch.tensor([low, 7.0]), torch.tensor([high, 7.0])

    def step(self, obs, action):
        low, high = self.action_low[0], self.action_high[0]
        place = obs + 0.1 * (2 * action[..., :1] - low - high) / (high - low)
        reward = -(place[..., 0] - 0.5).abs()
        return Step(place, reward, reward > 1, 0 * reward)


class Mirage:
    """It promises the more, the further right an action is, and is trusted only up to 0.2. If it `jumps`, an action
    beyond 0.8 also lands where every later step is trusted and pays well."""

    obs_size, action_low, action_high = 1, torch.tensor([-1.0]), torch.tensor([1.0])

    def __init__(self, offset=0.0, jumps=False):
        self.offset, self.jumps = offset, jumps

    def step(self, obs, action):
        push = action[..., 0]
        stake, trust = 1 + push, (-5 * (push - 0.2).relu()).exp()
        if self.jumps:
            obs, stake = obs + (action > 0.8), stake + 10 * (obs[..., 0] > 0)
        return Step(obs, stake + self.offset, push > 9, 0 * push, trust, stake)


def mbrl_agent(name, dynamics, **options):
    from mbrl.planning import create_trajectory_optim_agent_for_model
    from omegaconf import OmegaConf

    from metamodel.adapters.mbrl import ModelEnv

    optimiser = {"_target_": f"mbrl.planning.{name}Optimizer", "device": "cpu", "num_iterations": 3}
    config = {
        "_target_": "mbrl.planning.TrajectoryOptimizerAgent",
        "_recursive_": False,
        "action_lb": "???",
        "action_ub": "???",
        "planning_horizon": HORIZON,
        "optimizer_cfg": optimiser | {"population_size": 100} | MBRL_OPTIMISERS[name],
    }
    return create_trajectory_optim_agent_for_model(ModelEnv(dynamics, **options), OmegaConf.create(config), 2).act


def mppi_agent(dynamics, **options):
    from metamodel.adapters.pytorch_mppi import MPPI

    controller = MPPI(dynamics, num_samples=300, horizon=HORIZON, lambda_=0.2, **options)
    return lambda obs: controller.command(obs).numpy()


def torchrl_agent(dynamics, wrap=lambda env: env, **options):
    from tensordict import TensorDict

    from metamodel.adapters.torchrl import CEMPlanner, ModelEnv

    planner = CEMPlanner(wrap(ModelEnv(dynamics, np.zeros(dynamics.obs_size), **options)), HORIZON, 2, 200, 10)
    return lambda obs: planner(TensorDict(observation=torch.tensor(obs)))["action"].numpy()


def our_agent(dynamics, **options):
    settings = SearchSettings(horizon=HORIZON, plans=200)
    return MPC(dynamics, dynamics.action_low, dynamics.action_high, settings, **options).act


AGENTS = {f"mbrl-{name}": partial(mbrl_agent, name) for name in MBRL_OPTIMISERS}
AGENTS |= {"pytorch-mppi": mppi_agent, "torchrl": torchrl_agent, "ours": our_agent}


@pytest.fixture(params=AGENTS)
def make_agent(request):
    torch.manual_seed(0)  # the libraries draw their plans from the global generator
    return AGENTS[request.param]


def first_action(act):
    return act(np.zeros(1, np.float32)).item()


def test_the_planner_beats_random_actions_in_the_real_task(make_agent, point_dynamics):
    rng = np.random.default_rng(0)
    random = [point_return(lambda obs: rng.uniform(-1, 1, 2), seed=seed) for seed in range(20)]
    # Going straight to the goal and staying earns about 23.5.
    assert point_return(make_agent(point_dynamics)) > max(19, *random)


def test_the_planner_gives_up_a_reward_that_would_end_the_episode(make_agent):
    assert first_action(make_agent(Cliff(ends=False))) > 0
    assert first_action(make_agent(Cliff())) < 0


def test_the_last_step_of_an_episode_is_paid(make_agent):
    class NowOrNever(Cliff):
        def step(self, obs, action):
            step = super().step(obs, action)
            return step._replace(reward=step.reward + 50 * (step.terminated & (obs[..., 0] == 0)))

    assert first_action(make_agent(NowOrNever())) > 0


def test_a_plan_that_the_model_cannot_score_loses(make_agent):
    assert first_action(make_agent(Cliff(ends=False, jump=torch.nan, stay=-1.0))) < 0


@pytest.mark.parametrize("model", [Mirage(), Mirage(-100), Mirage(jumps=True)], ids=["gain", "cost", "jump"])
def test_the_planner_is_fooled_without_trust_and_not_with_it(make_agent, model):
    def settled(act):
        return [first_action(act) for _ in range(3)][-1]

    assert -0.4 < settled(make_agent(model)) < 0.35 < 0.5 < settled(make_agent(model, trust=False))


def test_a_model_that_names_no_stake_is_protected_too():
    class Plain(Mirage):
        def step(self, obs, action):
            step = super().step(obs, action)
            return Step(*step, trust=step.trust)

    assert first_action(our_agent(Plain(-100))) < 0.35 and first_action(mppi_agent(Plain(-100))) < 0.35


def mbrl_mppi_in_unit_actions(dynamics):
    unit = UnitActions(dynamics)
    act = mbrl_agent("MPPI", unit)
    return lambda obs: unit.action(act(obs))


def transformed_torchrl_agent(dynamics):
    from torchrl.envs import RewardScaling

    return torchrl_agent(dynamics, lambda env: env.append_transform(RewardScaling(0, 2)))


@pytest.mark.parametrize("make", [mppi_agent, torchrl_agent, transformed_torchrl_agent, mbrl_mppi_in_unit_actions])
def test_a_planner_takes_the_same_path_in_any_units(make):
    def path(low, high):
        torch.manual_seed(0)
        cart, places = Cart(low, high), [torch.zeros(1)]
        act = make(cart)
        for _ in range(12):
            places.append(cart.step(places[-1], torch.tensor(act(places[-1].numpy()))).next_obs)
        return torch.cat(places).tolist()

    plain = path(-1.0, 1.0)
    assert plain[-1] == pytest.approx(0.5, abs=0.15)
    for bounds in ((1000.0, 2000.0), (-500.0, 500.0), (0.0, 1e-7)):
        assert path(*bounds) == pytest.approx(plain, abs=0.01)


def test_mppi_starts_again_within_the_bounds():
    from metamodel.adapters.pytorch_mppi import MPPI

    controller = MPPI(Cart(1000.0, 2000.0), horizon=50)
    controller.reset()
    assert controller.get_action_sequence().mean(0).tolist() == pytest.approx([1500, 7], rel=0.1)


@pytest.mark.parametrize("view", [lambda guided: guided, UnitActions])
def test_mbrl_samples_around_the_policy_too(view):
    from metamodel.adapters.mbrl import ModelEnv
    from metamodel.planners.trust import cautious_step

    model = metamodel.load("pendulum")
    dynamics = model.condition(*model.memory.task(0)[:4])
    guided, obs, offset = view(model.guided(dynamics)), np.tile([0.0, 1, 0], (200, 1)), np.full((200, 1), 0.1)
    env = ModelEnv(guided)
    next_obs, reward, *_ = env.step(offset, env.reset(obs), sample=True)
    mean = guided.step(torch.tensor(obs), torch.tensor(offset))
    assert next_obs[:, 2].std() > 1e-3
    assert next_obs.mean(0) == pytest.approx(mean.next_obs[0].numpy(), abs=0.01)
    assert reward.mean() == pytest.approx(cautious_step(mean, torch.tensor(obs)).reward[0].item(), abs=0.1)


def test_doubt_about_the_task_lowers_trust_and_forbids_no_typical_step():
    model = metamodel.load("pendulum")
    rows = model.memory.task(0)
    blind, told = (each.step(*rows[:2]).trust.median() for each in (model.condition(), model.condition(*rows[:4])))
    assert 0.8 < blind < 0.97 < told


def test_mbrl_scores_plans_up_to_their_end():
    from metamodel.adapters.mbrl import ModelEnv

    plans = torch.tensor([[-1.0, -1, -1], [-1, 1, -1], [1, -1, 1]])[..., None]
    assert ModelEnv(Cliff()).evaluate_action_sequences(plans, np.zeros(1), 2).tolist() == [6, 5, 3]


def test_mbrl_samples_by_its_seed_or_follows_the_mean(point_dynamics):
    from metamodel.adapters.mbrl import ModelEnv

    obs, action = np.linspace(-0.5, 0.5, 14).reshape(7, 2), np.linspace(1, -1, 14).reshape(7, 2)

    def next_obs(ask=True, **options):
        env = ModelEnv(point_dynamics, **options)
        return env.step(action, env.reset(obs), sample=ask)[0]

    mean = point_dynamics.step(obs, action).next_obs.numpy()
    assert np.array_equal(next_obs(sample=False), mean) and np.array_equal(next_obs(ask=False), mean)
    assert np.array_equal(next_obs(seed=1), next_obs(seed=1))
    assert not np.array_equal(next_obs(seed=1), next_obs(seed=2))
    np.testing.assert_allclose(next_obs(), mean, atol=0.08)


def test_mppi_takes_and_gives_plain_observations():
    from metamodel.adapters.pytorch_mppi import MPPI

    controller = MPPI(Cliff(), horizon=3)
    rollouts = controller.get_rollouts([10.0], U=torch.tensor([[-1.0], [1], [-1]]))
    assert rollouts.tolist() == [[[11], [12], [12]]]
    with pytest.raises(MetamodelError, match=r"obs must be \[\.\.\., 1\], not \[3\]"):
        controller.command(np.zeros(3))


def test_the_torchrl_environment_keeps_its_specs(point_dynamics):
    from torchrl.envs import check_env_specs

    from metamodel.adapters.torchrl import ModelEnv

    check_env_specs(ModelEnv(point_dynamics, np.eye(2)))


def test_a_torchrl_rollout_stops_at_termination():
    from metamodel.adapters.torchrl import ModelEnv

    rollout = ModelEnv(Cliff(), starts=[5.0]).rollout(10, lambda observation: (observation - 6.5).sign())
    assert rollout["next", "reward"][:, 0].tolist() == [2, 2, 3]
    assert rollout["next", "terminated"][:, 0].tolist() == [False, False, True]


def test_torchrls_own_classes_are_left_alone_and_its_mppi_searches_in_any_units():
    from tensordict import TensorDict
    from torchrl import modules

    from metamodel.adapters.torchrl import ModelEnv, MPPIPlanner

    for planner in (modules.CEMPlanner, modules.MPPIPlanner):
        assert "torchrl/modules" in Path(planner.planning.__code__.co_filename).as_posix()

    class Returns(torch.nn.Module):
        def forward(self, rollout):
            rollout["advantage"] = rollout["next", "reward"].flip(-2).cumsum(-2).flip(-2)

    torch.manual_seed(0)
    planner = MPPIPlanner(ModelEnv(Cart(1000.0, 2000.0), [0.0]), Returns(), 1.0, 3, 3, 200, 10)
    assert planner(TensorDict(observation=torch.zeros(1)))["action"].tolist() == pytest.approx([2000, 7], rel=0.05)


def test_an_old_torchrl_is_refused(monkeypatch):
    monkeypatch.setattr("torchrl.__version__", "0.10.1")
    monkeypatch.delitem(sys.modules, "metamodel.adapters.torchrl", raising=False)
    with pytest.raises(ImportError, match=r"newer TorchRL than 0\.10\.1"):
        importlib.import_module("metamodel.adapters.torchrl")


@pytest.mark.parametrize(
    ("library", "command"),
    [
        ("mbrl", "pip install --no-deps mbrl==0.2.0"),
        ("pytorch_mppi", "pip install pytorch-mppi"),
        ("stable_baselines3", "pip install stable-baselines3"),
        ("torchrl", "pip install 'torchrl"),
    ],
)
def test_a_missing_library_is_named_with_its_install_command(library, command, monkeypatch):
    for name in {library, *(name for name in sys.modules if name.startswith(f"{library}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"metamodel.adapters.{library}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=command):
        importlib.import_module(f"metamodel.adapters.{library}")
