"""What an environment is sent, what it may return, and the contracts of our own environments."""

import pickle
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import metamodel
from metamodel import MetamodelError
from metamodel.collect.simulators import Simulators
from metamodel.envs import Family, Parameter, Split
from metamodel.envs.family import FamilyError
from metamodel.envs.registry import FAMILIES, find_family, make_env

OBS = np.array([1.0, 2.0])


class Scripted(Family):
    parameters = {"mass": Parameter()}
    splits = {"ood": Split({"mass": [(1, 2)]})}
    episode_steps = 5

    def __init__(self, **members):
        self.sent = []
        usual = {"observation_space": Box(-9, 9, (2,)), "action_space": Box(-1, 1, (2,))}
        self.members = usual | {"reset": lambda seed: (OBS, {}), "step": self.step} | members

    def step(self, action):
        self.sent.append(action.copy())
        action *= 10
        return OBS, 1.0, False, False, {}

    def make(self, task):
        task["mass"] *= 10
        env = gym.Env()
        vars(env).update(self.members)
        return env


class Locked(Scripted):
    """Its second motor is held at 2, and float32 has no -0.3."""

    def __init__(self):
        super().__init__(action_space=Box(np.array([-0.3, 2]), np.array([0.1, 2]), dtype=float))

    def step(self, action):
        assert self.members["action_space"].contains(action)
        return OBS + action, action[0], False, False, {}


def first_step(family, action=(0.5, -0.5)):
    simulators = Simulators(family, np.ones((1, 1)))
    simulators.reset(0, 0)
    step = simulators.step(torch.tensor([action]))
    assert simulators.tasks.item() == 1
    return [column[0].tolist() for column in step]


def test_an_environment_that_changes_its_action_and_its_task_changes_no_log():
    assert first_step(Scripted()) == [[1, 2], [0.5, -0.5], 1, [1, 2], False, False]


def test_actions_go_in_their_spaces_shape_and_observations_come_out_flat():
    family = Scripted(
        action_space=Box(-1, 1, (2, 1)), observation_space=Box(-9, 9, (1, 2)), reset=lambda seed: OBS[None]
    )
    assert first_step(family, (3.0, -0.5))[:2] == [[1, 2], [1, -0.5]]
    assert family.sent[0].tolist() == [[1], [-0.5]]


@pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")
def test_no_agent_oversteps_a_locked_or_a_float64_bound(tmp_path):
    sizes = {"model": {"updates": 8, "probe_updates": 4}, "policy": {"updates": 8}, "adapt": {"dyna_updates": 4}}
    collect = {"steps": 300, "oracle_steps": 100, "steps_per_update": 50}
    model = metamodel.train(tmp_path, env=f"{__name__}:Locked", preset="smoke", quiet=True, collect=collect, **sizes)
    for net in {model.policy, model.clone}:
        net.actor.flat.mul_(1000)  # so that it goes to the bounds
    obs, space = np.random.default_rng(0).normal(size=(20, 2)), Locked().members["action_space"]
    for planner in ("policy", "guided", "mpc"):
        assert all(map(space.contains, model.agent(model.condition(), planner).act(obs)))
    assert all(map(space.contains, model.memory.data.action.numpy()))


@pytest.mark.parametrize(
    "given", [OBS, (1.0, 2.0), [1, 2], (OBS, None), [[1, 2], {}], (torch.tensor(OBS), {})], ids=str
)
def test_what_reset_may_return(given):
    assert first_step(Scripted(reset=lambda seed: given))[0] == [1, 2]


@pytest.mark.parametrize(
    "given",
    [
        ([1, 2], 3, 1, 0, {}),
        (OBS[:, None], np.array([3.0]), np.array([True]), [False], None),
        [torch.tensor(OBS, requires_grad=True), torch.tensor(3.0), np.True_, torch.tensor(False), {}],
    ],
)
def test_what_step_may_return(given):
    assert first_step(Scripted(step=lambda action: given))[2:] == [3, [1, 2], True, False]


@pytest.mark.parametrize(
    ("method", "given", "cause"),
    [
        ("reset", None, "returned None: its observation from reset"),
        ("reset", (1.0, {}), "1 numbers as its observation from reset, which must have 2"),
        ("reset", ([0, np.nan], {}), "NaN or an infinity in its observation from reset"),
        ("reset", {"x": 1}, "its observation from reset must be an array"),
        ("step", (OBS, 1.0, False, {}), "returned 4 values from step"),
        ("step", (0.5, 1.0, False, False, {}), "1 numbers as its observation from step"),
        ("step", (OBS, OBS, False, False, {}), "2 numbers as its reward"),
        ("step", (OBS, "1", False, False, {}), "returned '1': its reward"),
        ("step", (OBS, np.inf, False, False, {}), "infinity in its reward"),
        ("step", (OBS, 1.0, None, False, {}), "returned None: its terminated"),
        ("step", (OBS, 1.0, False, 0.5, {}), "returned 0.5 for truncated"),
    ],
)
def test_any_other_value_is_named(method, given, cause):
    with pytest.raises(MetamodelError, match=f"the environment of task .*{cause}"):
        first_step(Scripted(**{method: lambda *_, **__: given}))


@pytest.mark.parametrize("copy", [deepcopy, lambda env: pickle.loads(pickle.dumps(env))], ids=["deepcopy", "pickle"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_copy_goes_on_as_its_original_does(name, copy):
    env = gym.make(f"metamodel/{name}-v0", disable_env_checker=True)
    env.reset(seed=0)
    env.step(action := np.full(env.action_space.shape, 0.5, np.float32))
    twin = copy(env)
    if name == "reach":
        env.reset(seed=0), twin.reset(seed=0)
    ours, theirs = ([each.step(action)[:2] for _ in range(5)] for each in (twin, env))
    np.testing.assert_equal(ours, theirs)
    assert (ours[0][0] != ours[-1][0]).any()


def test_a_render_mode_is_never_swapped_in_silence(monkeypatch):
    with pytest.raises(FamilyError, match="renders only as rgb_array, not depth_array"):
        make_env("hopper_param", render_mode="depth_array")
    with pytest.warns(UserWarning, match="HumanRendering"):
        assert gym.make("metamodel/hopper_param-v0", render_mode="human").render_mode == "human"


def test_a_task_of_the_wrong_size_is_refused():
    with pytest.raises(FamilyError, match="2 finite numbers, for mass, length"):
        gym.make("metamodel/pendulum-v0", task=[1, 1, 1])


def test_larger_geoms_rest_on_the_floor_and_not_in_it():
    family = find_family("gym/Ant-v5", Split({"geom_size": [(1, 2)]}))
    env = family.make({"geom_size": np.full(family.parameters["geom_size"].size, 2.5)}).unwrapped
    env.reset(seed=0)
    env.data.qpos[2] = 2
    for _ in range(60):
        env.step(np.zeros(8))
    model, data = env.model, env.data
    lowest = data.geom_xpos[:, 2] - np.abs(data.geom_xmat[:, 8]) * model.geom_size[:, 1] - model.geom_size[:, 0]
    assert lowest[1:].min() == pytest.approx(0, abs=0.02)
    with pytest.raises(FamilyError, match="derives body_subtreemass"):
        find_family("gym/Ant-v5", Split({"body_subtreemass": [(1, 2)]}))


@pytest.mark.parametrize("env_id", ["metamodel/hopper_param-v0", "Hopper-v5"])
def test_a_simulation_that_blows_up_gives_no_step(env_id):
    family = Scripted()
    family.make = lambda task: gym.make(env_id, disable_env_checker=True)
    simulators, action = Simulators(family, np.ones((1, 1))), torch.zeros(1, 3)
    simulators.reset(0, 0)
    simulators.envs[0].env.unwrapped.data.qvel[:] = 1e11
    with pytest.raises(MetamodelError, match=r"task \(mass 1\).*MuJoCo found the simulation unstable"):
        simulators.step(action)
    simulators.reset(0, 0)
    assert not simulators.step(action).terminated


def test_a_copied_robot_that_blows_up_says_so_to_any_caller():
    env = deepcopy(make_env("cheetah_vel"))
    env.reset(seed=0)
    env.model.actuator_gear[:] *= 1e9
    with pytest.raises(FamilyError, match="unstable"):
        env.step(np.ones(6))


@pytest.mark.parametrize(
    ("env_id", "name", "ood"),
    [("Reacher-v5", "gravity", {}), ("Reacher-v5", "actuator_ctrlrange", {"actuator_ctrlrange": [(2, 3)]})],
)
def test_a_range_that_changes_nothing_is_refused(env_id, name, ood, monkeypatch):
    monkeypatch.setattr("metamodel.envs.gym_mujoco.TRIED_STEPS", 300)
    with pytest.raises(FamilyError, match=f"{name} changes nothing in {env_id}.* {'1 and 2' if ood else '0.5 and 1'}"):
        find_family(f"gym/{env_id}", Split({name: [(0.5, 1)]}, ood))


@pytest.mark.parametrize("name", ["pendulum", "point_goal"])
def test_the_families_with_no_simulator_draw_their_state_and_their_task(name):
    def frames(task):
        env = gym.make(f"metamodel/{name}-v0", task=task, render_mode="rgb_array")
        env.reset(seed=0)
        first = env.render()
        for _ in range(5):
            env.step(env.action_space.high)
        return first, env.render()

    first, later = frames((1, 1))
    assert (first.shape, first.dtype) == ((240, 320, 3), np.uint8)
    assert (first != later).any() and (first != frames((0.5, 0.5))[0]).any()
