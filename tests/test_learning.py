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
from metamodel.adapt import learn
from metamodel.adapt.choice import Rewards, Trials, judged
from metamodel.adapt.imagination import ImaginedTask
from metamodel.config_files import overlay
from metamodel.data import buffer
from metamodel.model.world import Ensemble
from metamodel.planners.learner import PolicyLearner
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


def test_the_offline_policy_leaves_random_logs_behind(model):
    assert curve(model, Spring(), 1)[1][0] > 19 > 16 > curve(replace(model, policy=model.clone), Spring(), 1)[1][0]


def test_imagined_faults_let_the_policy_meet_a_weak_motor_at_once(model, tmp_path):
    env, returns = Spring(0.4), []
    for share in (1, 0):
        config = overlay(model.config, {"policy": {"fault_share": share}, "imagination": {"learning_rate": 0.03}})
        (folder := tmp_path / str(share)).mkdir()
        net = learn_policy(Run(folder, config, quiet=True), model.world, model.space, model.memory, [5]).by_radius[5]
        own = replace(with_settings(model, dyna_updates=0, fit=False), policy=net)
        returns.append(play(env, own.agent(own.condition(**wandering(env, 1)), "policy").act)["reward"].sum())
    assert returns[0] > returns[1] + 1.5


def test_the_return_rises_with_episodes_and_the_model_promised_as_much(model):
    before = model.policy.actor.flat.clone(), model.world.dynamics.net.flat.clone()
    returns = curve(plain := with_settings(model, fit=False, correct=False), pushed(), 2)[1]
    assert returns[1] > 18.5 > 17 > returns[0]
    agent, returns = curve(with_settings(model, correct=False), pushed(), 3)
    assert agent.promised_return == approx(returns[2], abs=1.5)  # by now it has been where its policy goes
    for off in ({"dyna_updates": 0}, {"tuning": 0}):
        assert curve(with_settings(plain, **off), pushed(), 2)[1][1] < 18
    assert all(map(torch.equal, before, (model.policy.actor.flat, model.world.dynamics.net.flat)))


def test_a_fall_does_not_spoil_the_estimate(model):
    upright, random = wandering(Spring(1.15), 1), np.random.default_rng(1)
    stuck = 12 + 0.01 * random.normal(size=(2001, 1))
    fallen = {
        "obs": stuck[:-1],
        "action": random.uniform(-1, 1, (2000, 1)),
        "reward": np.zeros(2000),
        "next_obs": stuck[1:],
    }
    both = {name: np.concatenate([upright[name], fallen[name]]) for name in upright}
    assert with_settings(model, correct=False).condition(**both).step([0.0], [0.5]).next_obs.item() / 0.5 == approx(
        1.15, abs=0.05
    )


def test_fine_tuning_is_trusted_where_the_task_has_been_and_rehearsal_holds_the_rest(model, monkeypatch):
    """Above x = 0.5 there is a drag that the logs never had, and the context stays up there."""
    rows = wandering(Spring(push=lambda x: -0.6 * (x - 0.5).clip(min=0)), 10, size=0.15, centre=0.75)

    def errors(dynamics):
        near, far = dynamics.step(rows["obs"], rows["action"]), dynamics.step([-1.2], [0.0])
        return np.abs(near.next_obs.numpy() - rows["next_obs"]).mean(), abs(far.next_obs.item() + 0.6), near, far

    def tuned():
        own = with_settings(model, correct=False, fit=False, dyna_updates=0, tuning=5)
        agent = own.agent(own.condition(**rows), "mpc")
        agent.learn(updates=60)
        return errors(agent.dynamics)

    error, _, near, far = tuned()
    assert error < 0.05 < 0.2 < errors(model.condition())[0]
    assert near.trust.median() > 0.8 and far.uncertainty > 2 * near.uncertainty.median()
    monkeypatch.setattr(learn, "DOUBT", 0)  # the members then agree about what they have kept from the logs
    monkeypatch.setattr(learn, "GUESS_RATE", 0)
    rehearsed = tuned()[1]
    monkeypatch.setattr(learn, "REHEARSED", 0)
    assert rehearsed < 0.05 and tuned()[1] > max(0.05, 2 * rehearsed)


def test_a_context_far_from_the_logs_spoils_no_prediction_on_their_other_side(model):
    dynamics = model.condition(**wandering(Spring(), 10, size=1.0, centre=2.0))
    obs, action = torch.full((3, 1), -5.0), torch.tensor([[-2.5], [0.0], [2.5]])
    assert (dynamics.step(obs, action).next_obs - (obs / 2 + action)).abs().max() < 0.1


def test_a_bad_trial_costs_one_episode_and_makes_the_next_more_careful(model, monkeypatch):
    """The learner here turns the policy round."""

    def turned(self, start, *_):
        net = copy.deepcopy(start)
        net.actor.layers(net.actor.flat)[-1][1].sub_(1)
        return net

    monkeypatch.setattr(ImaginedTask, "improved", turned)
    agent, (first, worse, third) = curve(with_settings(model, tuning=0), Spring(), 3)
    assert worse < first - 5 and third == approx(first, abs=0.7)
    assert agent.model.radius < model.radius


def test_the_clone_plays_where_the_policy_does_clearly_worse(model):
    """Here the two have changed places."""
    swapped = replace(with_settings(model, dyna_updates=1), policy=model.clone, clone=model.policy)
    first, second, third = curve(swapped, Spring(), 3)[1]
    assert third > 19 > 16 > max(first, second)


@pytest.mark.parametrize(
    ("earned", "promised", "fallback", "radius", "explores"),
    [(11, 11, None, 7, False), (9, 11, None, 5, False), (7, 11, "best", 2.5, False), (10, 20, None, 2.5, True)],
    ids=["promise kept", "promise missed", "bad trial", "poor model"],
)
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.01, -500)])
def test_real_returns_move_the_radius(earned, promised, fallback, radius, explores, scale, shift):
    best, earned, promised, worst = (scale * each + shift for each in (10, earned, promised, 0))
    verdict = judged(
        Trials(best="best", best_reward=best, promised=promised), "new", earned, Rewards(worst, best), {}, 5
    )
    assert (verdict.fallback, verdict.radius, verdict.trials.explores) == (fallback, radius, explores)


def test_noise_keeps_within_the_limits_and_out_of_the_exported_policy(model):
    agent = with_settings(model, dyna_updates=0).agent(planner="policy", limits={"action[0]": (0.1, 0.4)})
    agent.trials = agent.trials._replace(explores=True)
    rows = play(Spring(), agent.act, observe=agent.observe)
    noise = rows["action"] - agent.policy(torch.tensor(rows["obs"]).float()).numpy()
    assert noise[-10:].std() > 0.01 and rows["action"].min() > 0.0999 and rows["action"].max() < 0.4001
    rows = play(Spring(), agent.act)  # it would learn nothing from steps that it does not observe
    assert rows["action"][1:] == approx(agent.policy(torch.tensor(rows["obs"][1:]).float()).numpy(), abs=1e-5)


def test_reset_waits_until_there_is_enough_to_learn_from(model):
    agent, rounds = with_settings(model, dyna_updates=1).agent(), []
    for row in zip(*wandering(Spring(), 1).values(), strict=True):
        agent.observe(*row)
        agent.reset()
        rounds.append(agent.trials.rounds)
    assert rounds[5] == 0 and rounds[-1] == 1


def test_the_promise_keeps_to_the_limits_of_actions_and_returns_count_the_last_action(model):
    free, bound = (with_settings(model, dyna_updates=2).agent(limits=x) for x in (None, {"action[0]": (-1, 0)}))
    free.learn(), bound.learn()
    assert bound.promised_return < 10 < 18 < free.promised_return
    rows = model.memory.data.rows(slice(5))
    moving = model.agent(planner="mpc", reward=lambda o, a, n, last_action: (a - last_action)[..., 0])
    assert moving.dynamics.rewards(rows)[0, 1:].tolist() == approx(rows.action.diff(dim=0)[:, 0].tolist())


def test_a_glitch_that_was_observed_is_left_out_of_the_estimate(model):
    rows = wandering(Spring(), 3, size=0.3)
    rows["next_obs"][30] = rows["obs"][31] = 1e4
    agent = model.agent(planner="policy")
    for step in zip(*rows.values(), strict=True):
        agent.observe(*step)
    with pytest.warns(UserWarning, match="is a glitch"):
        agent.learn(updates=0)
    assert agent.tracker.estimate.rows == 3 * STEPS - 2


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
    for _ in range(7):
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
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        agent.save(path)
    assert metamodel.load_agent(path, reward).act([0.3]) == agent.act([0.3])


def test_an_agent_whose_reward_has_changed_is_saved_and_loaded(model, tmp_path):
    aim = {"at": 0.3}

    def reward(obs, action, next_obs):
        return -(next_obs[..., 0] - aim["at"]).abs()

    agent = with_settings(model, dyna_updates=12).agent(planner="policy", reward=reward)
    agent.save(tmp_path / "agent.safetensors")
    aim["at"] = -0.5
    assert metamodel.load_agent(tmp_path / "agent.safetensors", reward).act([0.0]) == agent.act([0.0]) < 0


def test_a_steps_work_and_the_experience_are_bounded(model, monkeypatch):
    monkeypatch.setattr(buffer, "KEPT_ROWS", 700)
    passed, fit = [], Ensemble.fit

    def counted(self, rows):
        passed[-1] += self.tasks * rows.obs.shape[1]
        return fit(self, rows)

    agent, rows = model.agent(planner="policy"), wandering(Spring(), 80)
    rows["next_obs"][1500:] -= 2 * rows["action"][1500:]  # the motor reverses
    rows["reward"] = 1 - abs(rows["next_obs"][:, 0] - GOAL)
    monkeypatch.setattr(Ensemble, "fit", counted)
    for row in zip(*rows.values(), strict=True):
        passed.append(0)
        agent.observe(*row)
        assert agent.experience.size <= 700
    assert max(passed) <= 500 < sum(passed) / 10
    assert len(agent.changes) == 1 and 1500 < agent.changes[0] < 1550


def test_an_observing_agent_warns_once_that_it_is_out_of_its_depth(model):
    for env, count in ((Spring(), 0), (Spring(-1.0), 1)):
        agent = model.agent(planner="policy")
        with warnings.catch_warnings(record=True, action="always") as caught:
            for row in zip(*wandering(env, 5).values(), strict=True):
                agent.observe(*row)
        assert [each.category for each in caught] == [metamodel.OutOfDepthWarning] * count
