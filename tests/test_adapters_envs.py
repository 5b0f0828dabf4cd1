"""The model as an environment of Gymnasium and of Stable-Baselines3."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from tiny import play, point_context, point_env, point_return

from metamodel import MetamodelError
from metamodel.adapters.gymnasium import ModelEnv, ModelVectorEnv
from metamodel.planners import Step


class Line:
    """Moves by its action, is paid its new position, and ends beyond 2.5."""

    obs_size, action_low, action_high = 1, torch.tensor([0.0]), torch.tensor([2.0])

    def step(self, obs, action):
        moved = obs + action
        return Step(moved, moved[..., 0], moved[..., 0] > 2.5, action[..., 0] / 2)


def vec_env(*args, **options):
    from metamodel.adapters.stable_baselines3 import ModelVecEnv

    return ModelVecEnv(*args, **options)


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("sample", [False, True])
def test_the_environment_passes_both_libraries_checks(point_dynamics, sample):
    from stable_baselines3.common import env_checker

    env = ModelEnv(point_dynamics, point_context()["obs"], 25, sample=sample)
    check_env(env, skip_render_check=True)
    env_checker.check_env(env)


def test_an_imagined_episode_follows_the_real_one(point_dynamics):
    real = play(point_env(), lambda obs: [-0.15, 0.1])
    imagined = play(ModelEnv(point_dynamics, real["obs"][0], 25), lambda obs: [-0.15, 0.1])
    np.testing.assert_allclose(imagined["next_obs"], real["next_obs"], atol=0.25)
    np.testing.assert_allclose(imagined["reward"], real["reward"], atol=0.25)


def test_termination_and_the_time_limit_are_told_apart():
    env = ModelEnv(Line(), [0.0], max_steps=3)
    env.reset()
    assert [env.step([1.5])[1:4] for _ in range(2)] == [(1.5, False, False), (3, True, False)]
    env.reset()
    assert [env.step([0.5])[1:4] for _ in range(3)] == [(0.5, False, False), (1, False, False), (1.5, False, True)]


def test_actions_are_clipped_and_uncertainty_is_passed_on():
    env = ModelEnv(Line(), [0.0], 3)
    env.reset()
    obs, *_, info = env.step([9.0])
    assert (obs.tolist(), info) == ([2], {"uncertainty": 1})


@pytest.mark.parametrize("library", ["gymnasium", "stable_baselines3"])
def test_a_doubtful_step_earns_less_and_a_lost_one_leads_nowhere(library):
    class Doubtful(Line):
        def step(self, obs, action):
            step = super().step(obs, action)
            return step._replace(trust=1 - action[..., 0] / 2, stake=step.reward + 1)

    def outcome(**options):
        env = (ModelVectorEnv if library == "gymnasium" else vec_env)(Doubtful(), [0.5], 9, 3, **options)
        env.reset()
        obs, reward, *_ = env.step(np.float32([[0], [0.5], [2]]))
        return [*obs[:, 0], *reward]

    assert outcome() == pytest.approx([0.5, 1, 0.5, 0.5, -1 + 2 * 0.75**4, -1])
    assert outcome(trust=False) == [0.5, 1, 2.5] * 2


def test_the_vector_environment_matches_gymnasiums_own_batching():
    ours = ModelVectorEnv(Line(), [0.0], 4, num_envs=3)
    theirs = gym.vector.SyncVectorEnv([lambda: ModelEnv(Line(), [0.0], 4)] * 3)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.metadata["autoreset_mode"] == theirs.metadata["autoreset_mode"]
    np.testing.assert_equal(ours.reset(), theirs.reset())
    actions, ends = np.float32([[0.25], [1], [2]]), np.zeros((2, 3), int)
    for index in range(12):
        if index == 7:
            mask = np.array([True, False, True])
            np.testing.assert_equal(*(env.reset(options={"reset_mask": mask}) for env in (ours, theirs)))
        outcome = ours.step(actions)
        np.testing.assert_equal(outcome, theirs.step(actions))
        ends += outcome[2:4]
    assert ends[0, 1:].all() and ends[1, 0]


def test_the_vec_env_matches_stable_baselines_own_batching():
    from stable_baselines3.common.vec_env import DummyVecEnv

    ours, theirs = vec_env(Line(), [0.0], 3, 3), DummyVecEnv([lambda: ModelEnv(Line(), [0.0], 3)] * 3)
    np.testing.assert_equal(ours.reset(), theirs.reset())
    actions = np.float32([[0.25], [1], [2]])  # times out; ends just as it times out; ends early
    for _ in range(6):
        outcome = ours.step(actions)
        np.testing.assert_equal(outcome, theirs.step(actions))
    assert outcome[2].all()
    assert [info["TimeLimit.truncated"] for info in outcome[3]] == [True, False, False]


@pytest.mark.parametrize("library", ["gymnasium", "stable_baselines3"])
def test_a_seed_settles_the_starts_and_the_samples(point_dynamics, library):
    def second_obs(seed, starts, sample):
        if library == "gymnasium":
            env = ModelVectorEnv(point_dynamics, starts, 5, 8, sample=sample)
            env.reset(seed=seed)
        else:
            env = vec_env(point_dynamics, starts, 5, 8, sample=sample)
            env.seed(seed)
            env.reset()
        return env.step(np.zeros((8, 2)))[0]

    for source in ((point_context()["obs"], False), (torch.zeros(2), True)):
        assert np.array_equal(second_obs(1, *source), second_obs(1, *source))
        assert not np.array_equal(second_obs(1, *source), second_obs(2, *source))


def test_stable_baselines_learns_the_real_task_inside_the_model(point_dynamics):
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecMonitor

    env = VecMonitor(vec_env(point_dynamics, point_context()["obs"][:1], 25, 64, sample=True))
    learner = PPO("MlpPolicy", env, n_steps=16, batch_size=256, n_epochs=4, learning_rate=3e-3, gamma=0.9, seed=0)
    learner.learn(15_000)
    # Random actions earn about 3, and going straight to the goal about 23.5.
    assert point_return(lambda obs: learner.predict(obs, deterministic=True)[0]) > 19


@pytest.mark.parametrize(
    ("starts", "max_steps", "num_envs", "message"),
    [
        (np.zeros((4, 2)), 5, 1, r"starts must be \[N, 1\]"),
        (np.zeros((0, 1)), 5, 1, "N at least 1"),
        ([np.nan], 5, 1, "finite"),
        ([0.0], 0, 1, "max_steps .* at least 1, not 0"),
        ([0.0], 5, 0, "num_envs .* at least 1, not 0"),
    ],
)
def test_bad_arguments_are_refused(starts, max_steps, num_envs, message):
    with pytest.raises(MetamodelError, match=message):
        ModelVectorEnv(Line(), starts, max_steps, num_envs)


def test_a_step_needs_a_reset_and_one_action_for_each_episode():
    env = ModelVectorEnv(Line(), [0.0], 5, 3)
    with pytest.raises(MetamodelError, match="call reset"):
        env.step(np.zeros((3, 1)))
    env.reset()
    with pytest.raises(MetamodelError, match=r"actions must be \[3, 1\], not \[1\]"):
        env.step(np.zeros(1))
