"""The shipped families: their tasks, rewards, terminations and symmetries, and users' ranges."""

import re
import sys
import tomllib
from itertools import product
from math import cos, sin, tau

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from small_runs import refusal

from metamodel.collect.benchmark import Benchmark
from metamodel.collect.simulators import Simulators, random_actions
from metamodel.config_files import build_config
from metamodel.envs import Family, Parameter, Split
from metamodel.envs.family import FamilyError
from metamodel.envs.registry import FAMILIES, find_family, make_env
from metamodel.envs.tasks import check_split, distance_from_training, draw_tasks
from metamodel.seeds import torch_rng

SIZES = {  # observations, actions, steps
    "hopper_param": (11, 3, 200),
    "walker_param": (17, 6, 200),
    "cheetah_dir": (17, 6, 200),
    "cheetah_vel": (17, 6, 200),
    "ant_dir": (27, 8, 200),
    "pendulum": (3, 1, 200),
    "cheetah_mass": (18, 6, 1000),
    "cheetah_crippled": (18, 6, 1000),
    "reach": (39, 4, 500),
    "point_goal": (2, 2, 25),
}
CADM = ("pendulum", "cheetah_mass", "cheetah_crippled")
quickly = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def benchmark(env, toml=""):
    return Benchmark.of(build_config({"env": env}, tomllib.loads(toml)))


def within(values, *intervals):
    return np.any([(low - 1e-9 <= values) & (values <= high + 1e-9) for low, high in intervals], axis=0)


@pytest.mark.filterwarnings("ignore:.*(Box observation space|For Box action|`seed` function)")
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_a_gymnasium_environment(name):
    env = gym.make(f"metamodel/{name}-v0")
    check_env(env.unwrapped, skip_render_check=True)
    assert (*env.observation_space.shape, *env.action_space.shape, env.spec.max_episode_steps) == SIZES[name]
    assert find_family(name).episode_steps == env.spec.max_episode_steps


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("cheetah_dir", *CADM)])
def test_tasks_are_seeded_and_lie_where_their_set_says(name):
    drawn = benchmark(name)
    np.testing.assert_equal(benchmark(name, "seed = 5").tasks, drawn.tasks)
    every = np.concatenate([*drawn.tasks.values(), *benchmark(name, "tasks.seed = 1").tasks.values()])
    assert len(np.unique(every, axis=0)) == len(every)
    for key, tasks in drawn.tasks.items():
        outside = distance_from_training(drawn.family, drawn.split, tasks) > 0
        assert outside.all() if key == "ood" else not outside.any()
    assert "ood" not in benchmark(name, "split = 'paper'").tasks


def test_the_published_ranges():
    assert {key: len(tasks) for key, tasks in benchmark("hopper_param").tasks.items() if key != "validation"} == {
        "train": 200,
        "iid": 20,
        "ood": 20,
    }
    assert len(benchmark("hopper_param", "split = 'paper'").tasks["train"]) == 20
    speeds, angles, directions = (benchmark(name).tasks for name in ("cheetah_vel", "ant_dir", "cheetah_dir"))
    assert within(speeds["train"], (0, 2)).all() and within(speeds["ood"], (2.5, 3)).all()
    assert within(angles["train"], (1.561, 4.846)).all() and within(angles["ood"], (0, 1.561), (4.846, tau)).all()
    assert benchmark("cheetah_vel", "split = 'paper'").tasks["train"].max() > 2.8
    assert sorted(directions["train"][:, 0]) == [-1, 1] and "ood" not in directions
    with pytest.raises(FamilyError, match="no OOD tasks"):
        make_env("cheetah_dir", ood=True)


@pytest.mark.parametrize("name", ["hopper_param", "walker_param"])
def test_an_ood_robot_has_one_group_moved(name):
    drawn = benchmark(name)
    moved = []
    for key, factors in drawn.family.unpack(drawn.tasks["ood"]).items():
        exponent = np.abs(np.log(factors) / np.log(1.3 if key == "damping" else 1.5))
        moved.append(within(exponent, (3, 4)).all(1))
        assert (moved[-1] | within(exponent, (0, 3)).all(1)).all() and moved[-1].any()
    assert (np.sum(moved, axis=0) == 1).all()


def pairs(first, second):
    return {*product(first, second)}


@pytest.mark.parametrize(
    ("name", "train", "moderate", "extreme"),
    [
        (
            "pendulum",
            pairs(*[np.arange(75, 126, 5) / 100] * 2),
            pairs([0.5, 0.7], [1.3, 1.5]) | pairs([1.3, 1.5], [0.5, 0.7]),
            pairs([0.2, 0.4], [1.6, 1.8]) | pairs([1.6, 1.8], [0.2, 0.4]),
        ),
        (
            "cheetah_mass",
            pairs(*[[0.75, 0.85, 1, 1.15, 1.25]] * 2),
            pairs(*[[0.4, 0.5]] * 2) | pairs(*[[1.5, 1.6]] * 2),
            pairs(*[[0.2, 0.3]] * 2) | pairs(*[[1.7, 1.8]] * 2),
        ),
        ("cheetah_crippled", pairs(range(4), [-1]), pairs([4, 5], [-1]), {(4, 5)}),
    ],
    ids=CADM,
)
def test_cadms_ranges(name, train, moderate, extreme):
    drawn = benchmark(name, "tasks.test_count = 3000").tasks
    found = [{*map(tuple, drawn[key].round(6).tolist())} for key in ("iid", "ood", "ood_extreme")]
    assert found == [train, moderate, extreme]


def test_the_pendulum_turns_by_its_unclipped_spin():
    env = make_env("pendulum", [0.5, 2])
    env.state = np.array([1.0, 7.9])
    obs, reward, *_ = env.step(np.array([2.0]))
    angle = 1 + (7.9 + (15 * sin(1) / 2 + 3 * 2 / (0.5 * 4)) * 0.05) * 0.05
    assert [*obs, reward] == pytest.approx([cos(angle), sin(angle), 8, -(1 + 0.1 * 7.9**2 + 0.001)])
    assert all(env.reset(seed=seed)[0][0] <= -cos(tau / 16) for seed in range(20))


def test_a_dead_motor_does_nothing_and_costs_nothing():
    def step(task, action):
        env = make_env("cheetah_crippled", task)
        env.reset(seed=0)
        return env.step(np.array(action))[:2]

    obs, reward = step([4, 5], [1, 1, 1, 0.5, 1, -1])
    np.testing.assert_equal((obs, reward), step([-1, -1], [1, 1, 1, 0.5, 0, 0]))
    assert reward == pytest.approx(obs[0] - 0.1 * 3.25)


def test_one_factor_scales_all_the_cheetahs_masses_and_no_inertia():
    plain, scaled = gym.make("HalfCheetah-v5").unwrapped.model, make_env("cheetah_mass", [2, 0.5]).model
    for array, factor in (("body_mass", 2), ("dof_damping", 0.5), ("body_inertia", 1)):
        np.testing.assert_allclose(getattr(scaled, array), factor * getattr(plain, array))


def test_further_test_ranges_from_a_config():
    toml = "[tasks.further]\nfast.speed = [4, 5]\napart = [{ speed = [-2, -1] }, { speed = [6, 7] }]"
    tasks = benchmark("cheetah_vel", toml).tasks
    assert within(tasks["ood"], (2.5, 3)).all() and within(tasks["ood_fast"], (4, 5)).all()
    assert within(tasks["ood_apart"], (-2, -1)).sum() == within(tasks["ood_apart"], (6, 7)).sum() == 10


def test_each_hopper_scales_its_own_model():
    family = find_family("hopper_param")
    task = np.random.default_rng(0).uniform(0.5, 2, 41)
    plain, scaled = (make_env("hopper_param", vector).model for vector in (np.ones(41), task))
    arrays = {"mass": "body_mass", "inertia": "body_inertia", "friction": "geom_friction", "damping": "dof_damping"}
    for name, factors in family.unpack(task).items():
        np.testing.assert_allclose(
            getattr(scaled, arrays[name]).ravel(), getattr(plain, arrays[name]).ravel() * factors
        )
    assert scaled.body_subtreemass[0] == pytest.approx(scaled.body_mass.sum())  # derived constants follow


@pytest.mark.parametrize(
    ("name", "task", "seconds", "expected"),
    [
        ("hopper_param", None, 0.016, lambda v, effort: v[0] - 0.001 * effort),
        ("walker_param", None, 0.016, lambda v, effort: v[0] + 1 - 0.001 * effort),
        ("cheetah_dir", [-1], 0.05, lambda v, effort: -v[0] - 0.05 * effort),
        ("cheetah_vel", [0.2], 0.05, lambda v, effort: -abs(v[0] - 0.2) - 0.05 * effort),
        ("ant_dir", [2.0], 0.05, lambda v, effort: v[0] * cos(2) + v[1] * sin(2)),
    ],
)
def test_rewards_and_observations_follow_the_simulator(name, task, seconds, expected):
    env, rng = make_env(name, task), np.random.default_rng(0)
    env.reset(seed=0)
    for _ in range(30):
        action, before = rng.uniform(-1, 1, env.action_space.shape), env.data.qpos[:2].copy()
        obs, reward, *_ = env.step(action)
        assert reward == pytest.approx(expected((env.data.qpos[:2] - before) / seconds, np.sum(action**2)))
        state = np.concatenate([env.data.qpos[2 if name == "ant_dir" else 1 :], env.data.qvel])
        np.testing.assert_array_equal(obs, state.astype(np.float32))
    assert env.data.time == pytest.approx(30 * seconds)


def random_episodes(name):
    drawn = benchmark(name)
    simulators = Simulators(drawn.family, drawn.tasks["train"][:2])
    return drawn.family, simulators.episodes(random_actions(drawn.family, torch_rng(0)), [0, 1])


def test_a_fallen_hopper_goes_on_to_the_time_limit():
    for episode in random_episodes("hopper_param")[1]:
        assert episode.obs[:, 0].min() < 0.5 and not episode.terminated.any()
        assert episode.truncated.tolist() == [False] * 199 + [True]


def test_a_fallen_walker_terminates_as_it_declares():
    family, episodes = random_episodes("walker_param")
    assert family.alive_between == {0: (0.5, np.inf)}
    for episode in episodes:
        assert episode.size < 200 and episode.terminated[-1] and not episode.truncated.any()
        assert episode.terminated.equal(episode.next_obs[:, 0] <= 0.5)


def test_a_fall_on_the_last_step_is_not_a_time_limit():
    family, (episode, _) = random_episodes("walker_param")
    simulators = Simulators(family, benchmark("walker_param").tasks["train"][:1])
    for steps, flags in [(episode.size, (True, False)), (episode.size - 1, (False, True))]:
        family.episode_steps, actions = steps, iter(episode.action.split(1))
        (replayed,) = simulators.episodes(lambda obs, actions=actions: next(actions), [0])
        assert (replayed.size, replayed.terminated[-1], replayed.truncated[-1]) == (steps, *flags)


def test_the_ants_symmetries_hold_in_the_simulator():
    env, rng, symmetries = make_env("ant_dir"), np.random.default_rng(0), find_family("ant_dir").symmetries()
    assert len({(symmetry.obs + 0).tobytes() for symmetry in symmetries} - {np.eye(27).tobytes()}) == 7

    def step(obs, action):
        env.set_observation(obs)
        return env.step(action)[0]

    obs, contacts = env.reset(seed=0)[0], 0
    for _ in range(25):
        action = rng.uniform(-1, 1, 8)
        after = step(obs, action)
        contacts += env.data.ncon
        for turn, turn_action in symmetries:
            np.testing.assert_allclose(step(turn @ obs, turn_action @ action), turn @ after, atol=1e-3)
        obs = after
    assert contacts


def test_reach_hides_its_goal_and_pays_for_reaching_it():
    goals = np.array([[-0.08, 0.82, 0.1], [0.08, 0.88, 0.28]])
    envs = [make_env("reach", goal) for goal in goals]
    first, other = (env.reset(seed=0)[0] for env in envs)
    for _ in range(60):
        np.testing.assert_array_equal(first, other)
        action = np.append(np.clip(20 * (goals[0] + [0, 0, 0.045] - first[:3]), -1, 1), 0)  # fingertips are lower
        (first, own_reward, *_), (other, other_reward, *_) = (env.step(action) for env in envs)
    assert own_reward > 9.5 and other_reward < 5


def test_reach_sees_the_puck_turned_as_metaworld_does():
    env = make_env("reach", np.array([0, 0.85, 0.2])).unwrapped
    env.reset(seed=0)
    for turn in Rotation.random(50, rng=0):
        env.data.geom("objGeom").xmat[:] = turn.as_matrix().ravel()
        np.testing.assert_allclose(env._get_quat_objects(), type(env).__base__._get_quat_objects(env), atol=1e-12)


def test_reach_without_metaworld_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "metaworld", None)
    assert "pip install '.[reach]'" in refusal("train", "--env", "reach", "--out", tmp_path / "run")


@pytest.mark.parametrize(
    ("env", "toml", "cause"),
    [
        ("cheetah_vel", "train.speed = [1.1, 3]", "the OOD range [2.5, 3] overlaps the training range [1.1, 3]"),
        ("cheetah_vel", "ood.speed = [[3, 4], [0.5, 0.6]]", "overlaps"),
        ("cheetah_vel", "ood.speed = [1, 1]", "overlaps"),
        ("cheetah_vel", "further.near.speed = [1, 3]", "overlaps"),
        ("cheetah_vel", "further.'a/b'.speed = [4, 5]", "only letters, digits and underscores"),
        ("cheetah_dir", "ood.direction = [1, 1]", "overlaps"),
        ("cheetah_vel", "train.velocity = [0, 1]", "unknown task parameter 'velocity'; this family has speed"),
        ("cheetah_vel", "train.speed = [2, 1]", "from low to high"),
        ("cheetah_vel", "train.speed = [0, 1, 2]", "[low, high] intervals"),
        ("cheetah_vel", "train.speed = [[0, 1], [2, 2]]", "use one kind"),
        ("hopper_param", "train.mass = [0, 1]", "must be above 0"),
        ("ant_dir", "train.angle = [90, 270]", "must lie within"),
        ("reach", "ood.goal_x = [0, 0.5]", "must lie within [-0.1, 0.1]"),
    ],
)
def test_bad_ranges_are_refused(env, toml, cause):
    with pytest.raises(FamilyError, match=re.escape(cause)):
        benchmark(env, f"[tasks]\n{toml}")


class Numbers(Family):
    def __init__(self, parameter):
        self.parameters = {"x": parameter}


# Disjoint intervals, in order.
unions = st.lists(st.integers(1, 60), min_size=4, max_size=10, unique=True).map(
    lambda ends: (np.sort(ends)[: len(ends) // 2 * 2].reshape(-1, 2) / 10).tolist()
)
parameters = st.sampled_from([Parameter(), Parameter(3), Parameter(3, scale=True), Parameter(angle=True)])


@quickly
@given(unions, parameters, st.integers(1, 30), st.booleans())
def test_draws_stay_in_their_own_union(intervals, parameter, count, tied):
    family, split = Numbers(parameter), Split({"x": intervals[::2]}, {"x": intervals[1::2]}, tied=tied)
    check_split(family, split)
    for ood, union in ((False, intervals[::2]), (True, intervals[1::2])):
        tasks = draw_tasks(family, split, count, np.random.default_rng(count), "ood" if ood else "train")
        assert tasks.shape == (count, parameter.size) and within(tasks, *union).all()
        assert ((distance_from_training(family, split, tasks) > 0) == ood).all()
        assert (tasks == tasks[:, :1]).all() == (tied or parameter.size == 1)


@quickly
@given(unions, st.integers(1, 50))
def test_each_interval_gets_its_share_of_the_draws(intervals, count):
    tasks = draw_tasks(Numbers(Parameter()), Split({"x": intervals}), count, np.random.default_rng(count))
    widths = np.diff(intervals)[:, 0]
    for interval, width in zip(intervals, widths, strict=True):
        assert abs(within(tasks, interval).sum() - count * width / widths.sum()) < 2


@quickly
@given(*[st.lists(st.integers(0, 6), min_size=2, max_size=2, unique=True).map(sorted)] * 2)
def test_ranges_are_refused_exactly_when_they_share_a_stretch(train, ood):
    try:
        check_split(Numbers(Parameter()), Split({"x": [train]}, {"x": [ood]}))
    except FamilyError:
        assert set(range(*train)) & set(range(*ood))
    else:
        assert not set(range(*train)) & set(range(*ood))
