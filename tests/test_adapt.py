"""Physics that training never showed, on a `point_goal` model. Each part is also shown to fail when switched off."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytest import approx
from tiny import GOAL, best_return, play, point_context, point_env, with_settings

import metamodel
from metamodel.adapters.gymnasium import ModelEnv
from metamodel.adapters.pytorch_mppi import MPPI
from metamodel.envs import MotorFault, with_motor_fault
from metamodel.envs.registry import find_family

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")

REVERSED, SWAPPED = [[1, 0], [0, -1]], [[0, 1], [1, 0]]


class Wind(gym.Wrapper):
    """No motor map can stand in for it: it blows whatever the action, and swirls."""

    def step(self, action):
        self.unwrapped.position = self.unwrapped.position + wind(self.unwrapped.position)
        return self.env.step(action)


def wind(position):
    return np.array([0.1, 0.0]) + 0.06 * np.sin(2 * position[..., ::-1])


def random_rows(env, count):
    rng = np.random.default_rng(0)
    episodes = [play(env, lambda obs: rng.uniform(-1, 1, 2), seed) for seed in range(-(-count // 25))]
    return {name: np.concatenate([episode[name] for episode in episodes])[:count] for name in episodes[0]}


def wind_error(dynamics):
    obs, action = (random_rows(Wind(point_env()), 1200)[name][-200:] for name in ("obs", "action"))
    return np.abs(dynamics.step(obs, action).next_obs.numpy() - (obs + wind(obs) + 0.2 * action)).mean()


def earned(agent, env):
    agent.reset()
    return play(env, agent.act, seed=1)["reward"].sum()


@pytest.mark.parametrize("motors", [REVERSED, SWAPPED, [[1, 0], [0, 0]], [[0.4, 0], [0, 1]]])
def test_a_motor_fault_is_found_in_one_episode(point_model, motors):
    context, action = random_rows(MotorFault(point_env(), motors), 25), np.array([0.7, -0.9])
    dynamics, true = point_model.condition(**context), 0.2 * action @ motors
    assert dynamics.motor_map.numpy() == approx(np.array(motors), abs=0.1)
    assert dynamics.step([0, 0], action).next_obs.numpy() == approx(true, abs=0.02)
    uncorrected = with_settings(point_model, correct=False).condition(**context)
    assert uncorrected.step([0, 0], action).next_obs.numpy() != approx(true, abs=0.05)


def test_the_error_in_a_wind_keeps_falling_with_more_context(point_model):
    contexts = [random_rows(Wind(point_env()), count) for count in (20, 100, 1000)]
    errors = [wind_error(point_model.condition(**context)) for context in contexts]
    uncorrected = wind_error(with_settings(point_model, correct=False).condition(**contexts[-1]))
    assert uncorrected > errors[0] > errors[1] > errors[2]
    assert errors[2] < 0.1 * uncorrected


def test_the_residual_is_less_sure_where_the_context_has_not_been(point_model):
    context = random_rows(Wind(point_env()), 100)  # the wind keeps it at x > 0
    seen, unseen = point_model.condition(**context).predict([[0.5, 0.0], [-1.0, 0.8]], [0.0, 0.0]).epistemic[:, :2]
    uncorrected = point_model.condition().predict([-1.0, 0.8], [0.0, 0.0]).epistemic[:2]
    assert unseen.sum() > 5 * seen.sum()
    assert unseen.sum() > 5 * uncorrected.sum()


def test_a_familiar_task_is_left_as_z_has_it(point_model, point_dynamics):
    rows = point_context(seed=3)
    plain = with_settings(point_model, correct=False).condition(**point_context())
    steps = [each.step(rows["obs"], rows["action"]).next_obs for each in (point_dynamics, plain)]
    torch.testing.assert_close(*steps, atol=0.01, rtol=0)  # the environment's own noise


def test_predict_export_rollout_and_an_adapter_carry_the_residual(point_model):
    dynamics = point_model.condition(**random_rows(Wind(MotorFault(point_env(), REVERSED)), 200))
    obs, action = torch.zeros(2, 2), torch.tensor([[0.0, 1.0], [0.0, 1.0]])
    env = ModelEnv(dynamics, starts=obs[0], max_steps=5)
    env.reset(seed=0)
    for next_obs in (
        dynamics.predict(obs, action).mean[0, :2],
        torch.export.export(dynamics, (obs, action)).module()(obs, action)[0][0],
        dynamics.rollout(obs, action[:, None]).mean[0, 0],
        env.step(action[0].numpy())[0],
    ):
        assert next_obs.tolist() == approx([0.1, -0.2], abs=0.03)


@pytest.mark.parametrize("rows", [1, 200])
def test_a_context_that_explains_nothing_leaves_a_finite_and_cautious_model(point_model, point_dynamics, rows):
    obs, action, next_obs = np.random.default_rng(0).uniform(-1, 1, (3, rows, 2))
    with pytest.raises(metamodel.MetamodelError, match="context has none"):
        point_model.condition(obs=obs, action=action, next_obs=next_obs)
    dynamics = point_model.condition(obs=obs, action=action, reward=obs[:, 0], next_obs=next_obs)
    noisy, clean = (each.predict([0.0, 0.0], [0.5, 0.5]) for each in (dynamics, point_dynamics))
    assert all(part.isfinite().all() for part in noisy) and not dynamics.explains_context
    if rows == 1:
        assert noisy.mean[:2].tolist() == approx([0.1, 0.1], abs=0.02)
    else:
        assert (noisy.std[:2] > 10 * clean.std[:2]).all()


def test_the_warning_says_whether_the_residual_explains_the_context(point_model):
    context = random_rows(MotorFault(point_env(), REVERSED), 50)
    with pytest.warns(metamodel.OutOfDepthWarning, match="model explains the context"):
        point_model.condition(**context)
    with pytest.warns(metamodel.OutOfDepthWarning, match="does not explain the context"):
        with_settings(point_model, correct=False).condition(**context)
    with warnings.catch_warnings(action="error"):
        point_model.condition(**random_rows(point_env((-0.2, 0.1)), 50))


@pytest.mark.parametrize("motors", [REVERSED, SWAPPED])
def test_the_agent_reaches_its_goal_on_faulty_motors(point_model, motors):
    env = MotorFault(point_env(), motors)
    context, blind = random_rows(env, 25), with_settings(point_model, correct=False, dyna_updates=0)
    assert earned(point_model.agent(point_model.condition(**context)), env) > best_return() - 2.5
    assert earned(blind.agent(blind.condition(**context)), env) < best_return() - 10


def long_episode(model, fault_at, steps=120):
    """The agent, and its distance from the goal at the end."""
    env = gym.wrappers.TimeLimit(MotorFault(point_env().unwrapped, REVERSED, start=fault_at), steps)
    agent = model.agent(model.condition(**random_rows(point_env(), 200)))
    return agent, np.linalg.norm(play(env, agent.act, observe=agent.observe)["obs"][-20:] - GOAL, axis=1).mean()


def test_a_change_in_mid_episode_is_noticed_and_overcome(point_model):
    agent, distance = long_episode(point_model, fault_at=40)
    assert len(agent.changes) == 1 and 40 < agent.changes[0] <= 70
    assert agent.dynamics.motor_map[1, 1] == approx(-1, abs=0.2)
    assert distance < 0.15
    agent, distance = long_episode(with_settings(point_model, changes=False), fault_at=40)
    assert not agent.changes and distance > 1


@pytest.mark.parametrize(("spreads", "changes"), [(0.3, 0), (1.5, 1)])
def test_a_change_of_the_reward_counts_once_it_is_large(point_model, spreads, changes):
    agent = point_model.agent(point_model.condition(**random_rows(point_env(), 200)))
    moved = np.add(GOAL, (spreads * point_model.world.domain.reward.std.item(), 0))
    for row in zip(*random_rows(point_env(moved), 150).values(), strict=True):
        agent.observe(*row)
    assert len(agent.changes) == changes


def watch(agent, rows):
    for row in zip(*rows.values(), strict=True):
        agent.observe(*row)


def test_a_change_throws_no_experience_away(point_model):
    agent = point_model.agent(point_model.condition(**random_rows(point_env(), 500)))
    watch(agent, random_rows(MotorFault(point_env(), REVERSED), 100))
    assert len(agent.changes) == 1 and 90 <= agent.dynamics.context.size <= 100
    watch(agent, random_rows(point_env(), 100))
    assert len(agent.changes) == 2 and 590 <= agent.dynamics.context.size <= 610
    assert agent.dynamics.motor_map.numpy() == approx(np.eye(2), abs=0.1)


@pytest.mark.parametrize("rows", [1, 5])
def test_novelty_is_known_from_the_first_rows(point_model, rows):
    agent, context = point_model.agent(), random_rows(Wind(point_env((1.6, -0.6))), rows)
    watch(agent, context)
    assert agent.dynamics.novelty.out_of_depth and point_model.condition(**context).novelty.out_of_depth


def test_trust_is_whole_where_the_model_has_data_and_falls_beyond(point_dynamics):
    action = torch.tensor([[0.5, 0.5], [8.0, -8.0]], requires_grad=True)
    near, far = point_dynamics.step([0.0, 0.0], action).trust
    assert near == 1 and 0 < far < 0.9
    assert torch.autograd.grad(far, action)[0][1].any()


def test_no_change_is_listed_where_there_is_none(point_model):
    agent, distance = long_episode(point_model, fault_at=1000, steps=400)
    assert not agent.changes and distance < 0.15


def test_an_agent_learns_a_fault_from_steps_without_rewards(point_model):
    agent, rows = point_model.agent(), random_rows(MotorFault(point_env(), SWAPPED), 40)
    for obs, action, next_obs in zip(rows["obs"], rows["action"], rows["next_obs"], strict=True):
        agent.observe(obs, action, None, next_obs)
    assert agent.dynamics.motor_map.numpy() == approx(np.array(SWAPPED), abs=0.1)


def test_an_agent_acts_for_the_users_own_reward_and_exports_its_policy(point_model, point_dynamics):
    spot = torch.tensor([0.3, -0.7])  # far from the task's own goal
    agent = point_model.agent(point_dynamics, reward=lambda obs, action, next_obs: -(next_obs - spot).norm(dim=-1))
    exported = torch.export.export(agent.policy, (torch.zeros(2),)).module()
    for act in (agent.act, lambda obs: exported(torch.from_numpy(obs))):
        assert play(point_env(), act)["obs"][-5:].mean(0) == approx(spot.numpy(), abs=0.15)


def test_guided_lends_the_policy_and_its_critic_to_another_planner(point_model, point_dynamics):
    guided, obs = point_model.guided(point_dynamics), np.array([0.4, -0.4], np.float32)
    assert guided.action(obs, [0, 0]) == approx(point_model.agent(point_dynamics, "policy").act(obs), abs=1e-5)
    offsets = [[0.0, 0.0], [2.0, -2.0]]
    towards, away = guided.step(obs, offsets).reward
    plain = point_dynamics.step(obs, guided.action(obs, offsets)).reward
    assert towards - away > plain[0] - plain[1] > 0  # the critic adds what the way back will cost

    torch.manual_seed(0)
    planner = MPPI(guided, num_samples=64, horizon=2, lambda_=0.05)
    searching = play(point_env(), lambda obs: guided.action(obs, planner.command(obs)), 1)["reward"].sum()
    alone = play(point_env(), lambda obs: guided.action(obs, [0, 0]), 1)["reward"].sum()
    assert searching > max(alone - 0.3, best_return() - 3)


def test_a_fault_wraps_any_family_from_its_step_on():
    family = find_family("pendulum")
    task = {"mass": np.ones(1), "length": np.ones(1)}
    sound, faulty = family.make(task), with_motor_fault(family, {0: -0.5}, start=2).make(task)
    sound.reset(seed=0), faulty.reset(seed=0)
    for effect in (2.0, 2.0, -1.0, -1.0):
        assert faulty.step(np.array([2.0]))[0] == approx(sound.step(np.array([effect]))[0])


@pytest.mark.parametrize("gains", [{2: 0.0}, [1.0], [1.0, np.nan], "dead"])
def test_gains_that_fit_no_motor_are_refused(gains):
    with pytest.raises(ValueError, match=r"motor|gains"):
        MotorFault(point_env(), gains)
