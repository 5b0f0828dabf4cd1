"""An agent that learns from its episodes, on a toy. Each part is also shown to fail when it is switched off."""

import copy
import pickle
import warnings
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from filelock import FileLock
from pytest import approx
from tiny import play, with_settings

import metamodel
from metamodel.adapt import context, improving, ridge, tuning
from metamodel.adapt.imagination import TRIALS
from metamodel.config_files import overlay
from metamodel.model.world import Ensemble
from metamodel.planners.learner import PolicyLearner
from metamodel.planners.support import Support
from metamodel.run.folder import Run
from metamodel.train.policy import learn_policy

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")

GOAL, STEPS = 0.6, 20
SMALL = {
    "tasks": {"validation_count": 2},
    "model": {"probe_updates": 150, "updates": 400, "width": 24, "depth": 2, "z_size": 2, "encoder_width": 16},
    "policy": {"updates": 100, "best_share": 1.0, "learner": {"width": 24}},
    "imagination": {"updates": 160, "rollouts": 96, "horizon": 3, "length": 10, "discount": 0.8},
    "adapt": {"dyna_updates": 60, "tuning": 1.5},
}


class Spring(gym.Env):
    """x' = x / 2 + gain * a + push(x), which should rest at `GOAL`. Beyond `edge` an episode ends."""

    def __init__(self, gain=1.0, push=lambda x: 0.0, edge=np.inf):
        self.gain, self.push, self.edge = gain, push, edge

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(-0.2, 0.2, 1), 0
        return self.x, {}

    def step(self, action):
        self.x = self.x / 2 + self.gain * action + self.push(self.x) + 0.01 * self.np_random.normal()
        self.steps += 1
        return self.x, 1 - abs(self.x[0] - GOAL), abs(self.x[0]) > self.edge, self.steps == STEPS, {}


def wandering(env, episodes, size=1.0, centre=0.0):
    random = np.random.default_rng(0)
    played = [play(env, lambda obs: centre + size * random.uniform(-1, 1, 1), seed) for seed in range(episodes)]
    return {name: np.concatenate([each[name] for each in played]) for name in played[0]}


@pytest.fixture(scope="module")
def model(shared_folder):
    with FileLock(shared_folder / "spring.lock"):
        logs = [wandering(Spring(gain), 40) for gain in (0.8, 1.2)]
        return metamodel.train(shared_folder / "spring", data=logs, quiet=True, **SMALL)


def episode(agent, env, seed=0):
    """Its return, of at most `STEPS`."""
    agent.reset()
    return episode_without_reset(agent, env, seed)


def episode_without_reset(agent, env, seed=0):
    obs, total, done = env.reset(seed=seed)[0], 0, False
    while not done:
        action = agent.act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        agent.observe(obs, action, reward, next_obs, terminated)
        obs, total, done = next_obs, total + reward, terminated or truncated
    return total


def curve(model, env, episodes):
    agent = model.agent(planner="policy")
    return agent, [episode(agent, env, seed) for seed in range(episodes)]


def pushed():
    """Neither z nor a motor map can stand in for it."""
    return Spring(push=lambda x: -0.4)


def test_the_offline_policy_leaves_random_logs_behind(model, tmp_path):
    config = overlay(model.config, {"imagination": {"updates": 0}})
    clone = learn_policy(Run(tmp_path, config, quiet=True), model.world, model.space, model.memory, None)[0]
    assert model.familiar_policy is model.policy
    assert curve(model, Spring(), 1)[1][0] > 19 > 16 > curve(replace(model, familiar_policy=clone), Spring(), 1)[1][0]


def test_imagined_faults_let_the_policy_meet_a_weak_motor_at_once(model, tmp_path):
    env, returns = Spring(0.4), []
    for share in (1, 0):
        config = overlay(model.config, {"policy": {"fault_share": share}, "imagination": {"learning_rate": 0.03}})
        (folder := tmp_path / str(share)).mkdir()
        net = learn_policy(Run(folder, config, quiet=True), model.world, model.space, model.memory, None)[0]
        own = replace(with_settings(model, dyna_updates=0, fit=False), policy=net, familiar_policy=net)
        returns.append(play(env, own.agent(own.condition(**wandering(env, 1)), "policy").act)["reward"].sum())
    assert returns[0] > returns[1] + 1.5


def test_the_return_rises_with_episodes_and_the_model_promised_as_much(model):
    before = model.policy.actor.flat.clone(), model.world.dynamics.net.flat.clone()
    agent, returns = curve(plain := with_settings(model, fit=False, correct=False), pushed(), 2)
    assert returns[1] > 18.5 > 17 > returns[0]
    assert agent.promised_return == approx(returns[1], abs=1.5)
    for off in ({"dyna_updates": 0}, {"tuning": 0}):
        assert curve(with_settings(plain, **off), pushed(), 2)[1][1] < 18
    assert all(map(torch.equal, before, (model.policy.actor.flat, model.world.dynamics.net.flat)))


def test_a_fall_does_not_spoil_the_estimate(model, monkeypatch):
    upright, random = wandering(Spring(1.15), 1), np.random.default_rng(1)
    stuck = 12 + 0.01 * random.normal(size=(2001, 1))
    fallen = {
        "obs": stuck[:-1],
        "action": random.uniform(-1, 1, (2000, 1)),
        "reward": np.zeros(2000),
        "next_obs": stuck[1:],
    }
    both = {name: np.concatenate([upright[name], fallen[name]]) for name in upright}

    def gain():
        return model.condition(**both).step([0.0], [0.5]).next_obs.item() / 0.5

    assert gain() == approx(1.15, abs=0.05)
    monkeypatch.setattr(Support, "known", lambda self, obs: torch.ones(obs.shape[:-1]))
    assert gain() != approx(1.15, abs=0.07)


def test_a_context_in_one_place_spoils_no_prediction_in_another(model, monkeypatch):
    """Above x = 0.5 there is a drag that the logs never had, and the context stays up there."""
    rows = wandering(Spring(push=lambda x: -0.6 * (x - 0.5).clip(min=0)), 10, size=0.15, centre=0.75)

    def errors(dynamics):
        near = dynamics.step(rows["obs"], rows["action"]).next_obs.numpy() - rows["next_obs"]
        return np.abs(near).mean(), abs(dynamics.step([-1.2], [0.0]).next_obs.item() + 0.6)

    def tuned():
        own = with_settings(model, correct=False, fit=False, tuning=5)
        return errors(own.agent(own.condition(**rows), "mpc").dynamics)

    for near, far in (errors(with_settings(model, fit=False).condition(**rows)), tuned()):
        assert near < 0.05 and far < 0.05
    assert errors(model.condition())[0] > 0.2
    monkeypatch.setattr(tuning, "REHEARSED", 0)
    assert tuned()[1] > max(0.05, 2 * far)


def test_a_network_that_proves_worse_than_a_linear_model_is_not_used_beyond_the_context(model, monkeypatch):
    """Far from the logs, where the system is as linear as ever, and the network is not."""
    rows = wandering(Spring(), 10, size=1.5, centre=2.5)

    def error():
        """The worst of several actions: for any one, the network may be right by chance."""
        obs, action = torch.full((3, 1), -5.0), torch.tensor([[-2.5], [0.0], [2.5]])
        return (model.condition(**rows).step(obs, action).next_obs - (obs / 2 + action)).abs().max().item()

    guarded = error()
    monkeypatch.setattr(ridge, "DISTRUST", 0)
    assert guarded < 0.1 and error() > 2 * guarded


def test_after_a_clearly_worse_episode_the_best_policy_plays_again(model, monkeypatch):
    """The learner here turns the policy round, and the model cannot tell."""
    monkeypatch.setattr(
        PolicyLearner, "improve", lambda self, *_: self.net.actor.layers(self.net.actor.flat)[-1][1].sub_(1)
    )
    monkeypatch.setattr(improving, "finish", lambda work: torch.zeros(3 * TRIALS))
    first, worse, third = curve(with_settings(model, tuning=0), Spring(), 3)[1]
    assert worse < first - 5 and third == approx(first, abs=0.7)
    assert curve(with_settings(model, tuning=0, rollback=False), Spring(), 3)[1][2] < first - 5


def test_a_policy_that_the_model_expects_less_of_never_plays(model):
    wild = replace(
        model, config=overlay(model.config, {"imagination": {"learning_rate": 30.0}, "adapt": {"tuning": 0}})
    )
    assert min(curve(wild, Spring(), 2)[1]) > 19


def test_a_model_that_is_known_to_flatter_must_promise_that_much_more(model):
    for flattery, stays in ((1.0, False), (3.0, True)):
        agent = curve(replace(with_settings(model, dyna_updates=20, correct=False), flattery=flattery), pushed(), 2)[0]
        assert (agent.knowledge.controller.net is model.familiar_policy) == stays


def test_a_clone_that_beat_the_learned_policy_plays_until_its_own_return_is_known(model):
    for flattery, stays in ((1.0, False), (1.001, True)):
        own = replace(with_settings(model, dyna_updates=30, correct=False), flattery=flattery)
        own = replace(own, familiar_policy=own.policy)
        agent = own.agent(own.condition(**wandering(pushed(), 3)), planner="policy")
        agent.learn()
        assert (agent.knowledge.controller.net is own.familiar_policy) == stays


def test_a_glitch_that_was_observed_is_left_out_of_the_estimate(model):
    rows = wandering(Spring(), 3, size=0.3)
    rows["next_obs"][30] = rows["obs"][31] = 1e4
    agent = model.agent(planner="policy")
    for step in zip(*rows.values(), strict=True):
        agent.observe(*step)
    agent.learn(updates=0)
    assert agent.knowledge.estimate.rows == 3 * STEPS - 2


def test_episodes_that_end_at_once_make_it_gentler_and_then_bolder(model):
    env = Spring(gain=6, edge=1.5)
    agent = with_settings(model, dyna_updates=2, fit=False, correct=False).agent(planner="policy")
    boldness, lengths = [], []
    for seed in range(5):
        episode(agent, env, seed)
        boldness.append(agent.knowledge.controller.boldness), lengths.append(env.steps)
    survived = lengths.index(STEPS)
    assert lengths[0] < 3 and boldness[survived] < 1 == boldness[0] and boldness[survived + 1] > boldness[survived]
    agent = with_settings(model, dyna_updates=2, fit=False, correct=False, caution=False).agent(planner="policy")
    for seed in range(survived + 1):
        episode(agent, env, seed)
        assert env.steps < STEPS


@pytest.mark.parametrize(
    "reward",
    [
        lambda obs, action, next_obs: -1000 - (next_obs[..., 0] + 0.8).abs(),
        lambda obs, action, next_obs: torch.from_numpy(-abs(next_obs.numpy()[..., 0] + 0.8)),
    ],
    ids=["offset", "numpy"],
)
def test_it_learns_for_a_reward_of_the_users_own(model, reward):
    agent = model.agent(planner="policy", reward=reward)
    assert play(Spring(), agent.act)["obs"][-10:].mean() == approx(-0.8, abs=0.2)


def test_a_policy_learns_to_keep_within_a_limit(model):
    agent = model.agent(planner="policy", limits={0: (None, 0.3)})
    assert 0 < play(Spring(), agent.act)["obs"][-10:].mean() < 0.35


def test_the_critic_leads_it_to_a_reward_that_has_no_slope(model):
    """It may settle for passing through every other step."""
    agent = model.agent(planner="policy", reward=lambda obs, action, next_obs: (next_obs[..., 0] + 0.8).abs() < 0.3)
    assert (abs(play(Spring(), agent.act)["obs"][-10:] + 0.8) < 0.3).mean() >= 0.4


def test_an_interrupted_round_leaves_the_agent_as_it_was(model, monkeypatch):
    brief = with_settings(model, dyna_updates=6)
    agents = [curve(brief, pushed(), 1)[0] for _ in range(2)]
    update = PolicyLearner.update

    def interrupted(*arguments):
        update(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PolicyLearner, "update", interrupted)
        agents[0].learn()
    assert agents[0].act([0.1]) == agents[1].act([0.1])
    assert episode(agents[0], pushed()) == episode(agents[1], pushed())


@pytest.mark.parametrize("planner", ["guided", "mpc"])
def test_a_saved_agent_goes_on_exactly_where_it_was(model, tmp_path, planner):
    agent, env = with_settings(model, dyna_updates=6).agent(planner=planner), pushed()
    episode(agent, env), episode(agent, env)
    obs = env.reset(seed=0)[0]
    while not (agent.revision and agent.revision.pieces):  # in the middle of its work on an estimate
        agent.observe(obs, action := agent.act(obs), None, obs := env.step(action)[0])
    agent.save(tmp_path / "agent.safetensors")
    copies = [
        metamodel.load_agent(tmp_path / "agent.safetensors"),
        copy.deepcopy(agent),
        pickle.loads(pickle.dumps(agent)),
    ]
    expected, *found = ([episode_without_reset(each, env), episode(each, env)] for each in (agent, *copies))
    assert found == [expected] * 3


def test_a_saved_agent_asks_for_its_reward_and_a_failed_save_loses_nothing(model, tmp_path, monkeypatch):
    def reward(obs, action, next_obs):
        return -next_obs[..., 0].abs()

    agent, path = with_settings(model, dyna_updates=2).agent(reward=reward), tmp_path / "agent.safetensors"
    agent.save(path)
    with pytest.raises(metamodel.MetamodelError, match="pass the same function"):
        metamodel.load_agent(path)
    with pytest.raises(metamodel.MetamodelError, match="holds an agent, not a model"):
        metamodel.load(path)
    with pytest.raises(metamodel.MetamodelError, match="cannot write"):
        agent.save(tmp_path / "absent" / "agent.safetensors")
    monkeypatch.setattr("metamodel.storage.save_file", lambda _, path, __: path.write_bytes(b"half") / 0)
    with pytest.raises(ZeroDivisionError):
        agent.save(path)
    assert metamodel.load_agent(path, reward).act([0.3]) == agent.act([0.3])


def test_a_steps_work_and_the_experience_are_bounded(model, monkeypatch):
    monkeypatch.setattr(context, "KEPT_ROWS", 700)
    passed, step = [], Ensemble.step

    def counted(self, obs, *more):
        passed[-1] += obs.shape[:-1].numel()
        return step(self, obs, *more)

    agent, rows = model.agent(planner="policy"), wandering(Spring(), 80)
    rows["next_obs"][1500:] -= 2 * rows["action"][1500:]  # the motor reverses
    monkeypatch.setattr(Ensemble, "step", counted)
    for row in zip(*rows.values(), strict=True):
        passed.append(0)
        agent.observe(*row)
        assert agent.experience.size <= 700
    assert max(passed) <= 1900 < sum(passed) / 10
    assert len(agent.changes) == 1 and 1500 < agent.changes[0] < 1550


def test_an_observing_agent_warns_once_that_it_is_out_of_its_depth(model):
    for env, count in ((Spring(), 0), (Spring(-1.0), 1)):
        agent = model.agent(planner="policy")
        with warnings.catch_warnings(record=True, action="always") as caught:
            for row in zip(*wandering(env, 5).values(), strict=True):
                agent.observe(*row)
        assert [each.category for each in caught] == [metamodel.OutOfDepthWarning] * count
