"""Each planner on a line whose best actions are known."""

import numpy as np
import pytest
import torch
from pytest import approx

from metamodel.planners import MPC, SearchSettings, Step
from metamodel.planners import mpc as mpc_module
from metamodel.planners.actor_critic import ActorCritic
from metamodel.planners.dynamics import Path, step_by_step
from metamodel.planners.gradient import GradientMPC
from metamodel.planners.learner import PolicyLearner, lambda_returns
from metamodel.planners.optimisers import cem_weights, mppi_weights, optimise
from metamodel.planners.policy import Policy
from metamodel.planners.sac import SAC, Batch, learn_from
from metamodel.planners.settings import GradientSettings, ImaginationSettings, LearnerSettings

BOUNDS = [-1.0], [1.0]


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


class Line:
    """x moves by action / 2 and earns 1 - |x - goal|. An episode ends beyond `cliff`."""

    def __init__(self, goals, cliff=np.inf):
        self.goals, self.cliff = torch.as_tensor(goals).view(-1, 1), cliff

    def step(self, obs, action):
        x = (obs + action / 2)[..., 0]
        return Step(x[..., None], 1 - (x - self.goals).abs(), x > self.cliff, 0 * x)


def walk(agent, line, steps=6):
    obs = torch.zeros(len(line.goals), 1)
    agent.reset()
    for _ in range(steps):
        obs = line.step(obs[:, None], torch.from_numpy(agent.act(obs))[:, None]).next_obs[:, 0]
    return obs[:, 0].tolist()


def test_weights_of_each_optimiser():
    scores = torch.tensor([[0.0, 2.0, 1.0, -5.0]])
    assert cem_weights(scores, SearchSettings(elite_share=0.5)).tolist() == [[0, 0.5, 0.5, 0]]
    weights = mppi_weights(torch.tensor([-1.0, 0.0, 1.0]), SearchSettings(temperature=1 / np.log(2)))
    assert weights.tolist() == approx([1 / 7, 2 / 7, 4 / 7])


@pytest.mark.parametrize("optimiser", ["cem", "mppi"])
def test_mpc_reaches_each_tasks_goal(optimiser):
    line = Line([-1.2, 0.7])
    agent = MPC(line, *BOUNDS, SearchSettings(optimiser, horizon=3, plans=128, iterations=4))
    assert walk(agent, line) == approx([-1.2, 0.7], abs=0.1)


def test_mpc_earns_nothing_after_termination():
    line = Line([1.0], cliff=0.6)
    agent = MPC(line, *BOUNDS, SearchSettings(horizon=3), discount=0.5)
    plans = torch.tensor([[1.0, 1.0, 0.0], [1.0, 0.0, 0.0]]).view(1, 2, 3, 1)
    assert agent.score(torch.zeros(1, 1), plans)[0].tolist() == approx([0.5 + 0.5 * 1, 0.5 + 0.25 + 0.125])


def test_mpc_charges_a_doubtful_step_and_pays_the_worst_from_a_lost_one():
    class Doubtful(Line):
        def step(self, obs, action):
            step = super().step(obs, action)
            return step._replace(trust=1 - action[..., 0], stake=step.reward + 2)

    plans, obs = torch.tensor([[0.2, 0.0], [0.6, 0.0]]).view(1, 2, 2, 1), torch.zeros(1, 1)
    assert MPC(Doubtful([1.0]), *BOUNDS).score(obs, plans)[0].tolist() == approx([-2 + 2.1 * 0.8**4 + 0.1, -4])
    assert MPC(Doubtful([1.0]), *BOUNDS, trust=False).score(obs, plans)[0].tolist() == approx([0.2, 0.6])


def test_chunking_leaves_scores_as_they_are(monkeypatch):
    agent, obs = MPC(Line([0.3, -0.4]), *BOUNDS), torch.zeros(2, 1)
    plans = torch.rand(2, 37, 4, 1, generator=rng())
    whole = agent.score(obs, plans)
    monkeypatch.setattr(mpc_module, "CHUNK_ROWS", 10)
    assert torch.equal(agent.score(obs, plans), whole)


@pytest.mark.parametrize("optimiser", ["cem", "mppi"])
def test_plans_that_score_nan_never_win(optimiser):
    def score(plans):
        action = plans[..., 0, 0]
        return torch.where(action > 0, torch.nan, -10 - (action + 0.5).abs())

    best = optimise(score, torch.zeros(1, 1, 1), SearchSettings(optimiser, plans=256, iterations=4), rng())
    assert best.item() == approx(-0.5, abs=0.15)


def test_returns_stop_at_a_termination_and_turn_poor_without_trust():
    """Three rollouts of two steps: one goes on, one terminates in its first step, and one is half trusted there."""
    reward, ends = torch.tensor([[1.0] * 3, [2.0] * 3]), torch.tensor([[False, True, False], [False] * 3])
    known, values = torch.tensor([[1, 1, 0.5], [1, 1, 1]]), torch.tensor([[8.0] * 3, [4.0] * 3])
    returns = lambda_returns(Path(reward, reward, ends), known, values, torch.tensor(-10.0), discount=0.5, trace=0.75)
    assert returns.tolist() == [[1 + (0.25 * 8 + 0.75 * 4) / 2, 1, (3.5 - 10) / 2], [4, 4, 4]]


class KnownLine(Line):
    """As an ensemble of one member, which loses its trust beyond `edge`."""

    members = 1

    def __init__(self, goals, edge=np.inf):
        super().__init__(goals)
        self.edge = edge

    def step(self, obs, action):
        step = super().step(obs, action)
        return step._replace(trust=(-(step.next_obs[..., 0].abs() - self.edge).relu()).exp())

    def roll_out(self, obs, act, steps, generator):
        return step_by_step(self, obs, act, steps)


def learned(line, starts, worst, updates=150):
    """A policy that is told each task's goal."""
    net, settings, generator = ActorCritic(1, 1, 1, 32, rng(), critics=1), ImaginationSettings(0, 64, 3, 10, 0.7), rng()
    net.expect(torch.tensor([worst, worst + 2]), settings.discount)
    learner = PolicyLearner(net, settings, starts[:, None], worst)
    policy = Policy(net, line.goals * (len(line.goals) > 1))
    for step in range(updates):
        learner.update(policy, line, step, updates, generator)
    return net


@pytest.fixture(scope="module")
def dyna_net():
    return learned(KnownLine(np.linspace(-1.2, 1.2, 16).tolist()), torch.linspace(-1.5, 1.5, 100), -1.0, 300)


def test_the_learner_finds_the_best_policy_and_its_value_in_any_model(dyna_net):
    line = Line([-1.0, 0.8])
    assert walk(Policy(dyna_net, line.goals), line) == approx([-1.0, 0.8], abs=0.1)
    assert Policy(dyna_net, line.goals).value(line.goals[:, None])[:, 0].tolist() == approx([1 / 0.3] * 2, rel=0.15)


@pytest.mark.parametrize("goal", [4.0, 400.0], ids=["small rewards", "far below 0"])
def test_the_learner_stays_where_the_model_is_trusted_whatever_the_sign_of_the_reward(goal):
    """The model pays for going right."""

    def reached(edge):
        net = learned(KnownLine([goal], edge), torch.linspace(-0.2, 0.2, 100), 0.8 - goal, 80)
        return walk(Policy(net, torch.zeros(1, 1)), Line([goal]))[0]

    assert 0.1 < reached(edge=0.2) < 0.7 and reached(edge=np.inf) > 1.2


def test_a_step_unpacks_as_four_predictions_and_keeps_its_trust():
    step = KnownLine([0.0], edge=0).step(torch.ones(1, 1, 1), torch.zeros(1, 1, 1))
    assert len(step) == 4 and step._replace(reward=step.reward + 1).trust.item() == approx(np.exp(-1))
    assert Step(*step).trust == 1


def test_the_gradient_planner_acts_when_its_solver_fails(monkeypatch):
    class SmoothLine(Line):
        def roll_out(self, obs, act, steps):
            return step_by_step(self, obs, act, steps)

        def earned(self, obs, action, next_obs):
            return 1 - (next_obs[..., 0] - self.goals).abs()

    def fails(*_, **__):
        raise RuntimeError("Maximum number of iterations reached.")

    monkeypatch.setattr("metamodel.planners.gradient.nnls", fails)
    line = SmoothLine([1.0])
    agent = GradientMPC(line, -torch.ones(1), torch.ones(1), GradientSettings(horizon=4, moves=2))
    assert walk(agent, line) == approx([1], abs=0.3)


def test_guided_mpc_corrects_a_misled_policy(dyna_net):
    line, misled = Line([0.6]), Policy(dyna_net, torch.tensor([[0.3]]))
    agent = MPC(line, *BOUNDS, SearchSettings("mppi", 3, 128, 3, noise=0.5), misled, discount=0.7)
    assert walk(misled, line) == approx([0.3], abs=0.1)
    assert walk(agent, line) == approx([0.6], abs=0.1)


def test_the_regulariser_holds_the_policy_to_the_logged_action():
    def learned_action(cloning):
        generator, zero, one = rng(), torch.zeros(512, 1), torch.ones(512)
        action = 2 * torch.rand(512, 1, generator=generator) - 1
        pool = Batch(zero, zero, action, action[:, 0], zero, 0 * one, (action[:, 0] < 0).float())
        learner = SAC(ActorCritic(1, 1, 1, 16, generator), LearnerSettings(16, 64, 5e-3, cloning=cloning))
        learn_from(learner, pool, range(500), 500, generator)
        return learner.net.act(zero[:1], zero[:1]).item()

    # Half the rows pull towards -0.5, and the reward's slope is 1: the balance is at -0.5 + 2 / cloning.
    assert learned_action(10) == approx(-0.3, abs=0.12)
    assert learned_action(0) > 0.5
