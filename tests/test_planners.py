"""Each planner on a line whose best actions are known."""

import numpy as np
import pytest
import torch
from pytest import approx

from metamodel.planners import MPC, SearchSettings, Step
from metamodel.planners import mpc as mpc_module
from metamodel.planners.actor_critic import ActorCritic
from metamodel.planners.dyna import imagine, learn_from, n_step_batch
from metamodel.planners.optimisers import cem_weights, mppi_weights, optimise
from metamodel.planners.policy import Policy
from metamodel.planners.sac import SAC, Batch
from metamodel.planners.settings import LearnerSettings
from metamodel.planners.team import Team

BOUNDS = [-1.0], [1.0]


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


class Line:
    """x moves by action / 2 and earns 1 - |x - goal|. An episode ends beyond `cliff`; x > 0 is uncertain."""

    def __init__(self, goals, cliff=np.inf):
        self.goals, self.cliff = torch.as_tensor(goals).view(-1, 1), cliff

    def step(self, obs, action):
        x = (obs + action / 2)[..., 0]
        return Step(x[..., None], 1 - (x - self.goals).abs(), x > self.cliff, x.clamp(min=0))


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


def test_mpc_avoids_uncertain_states_when_they_are_charged_for():
    line = Line([1.0])
    agent = MPC(line, *BOUNDS, SearchSettings(horizon=2, plans=128, iterations=4, penalty=2))
    assert walk(agent, line) == approx([0], abs=0.1)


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


def test_rollouts_stop_at_termination_and_bootstrap_at_the_horizon():
    net = ActorCritic(1, 1, 1, 8, rng())
    obs = torch.tensor([[-9.0], [9.0]])
    rows = imagine(Line([0.0, 0.0], cliff=5), net, obs, torch.zeros(2, 1), horizon=3, penalty=2, generator=rng())
    assert rows.bootstrap.tolist() == [1, 0, 1, 1]
    assert rows.reward[1] == approx(1 - 3 * rows.next_obs[1, 0])


@pytest.fixture(scope="module")
def dyna_net():
    generator = rng()
    learner = SAC(ActorCritic(1, 1, 1, 32, generator), LearnerSettings(32, 64, 5e-3, 0.7, 0.1))
    for start in range(0, 800, 100):
        obs, goals = 3 * torch.rand(2, 1000, 1, generator=generator) - 1.5
        pool = imagine(Line(goals), learner.net, obs, goals, 3, 0, generator)
        learn_from(learner, pool, range(start, start + 100), 800, generator)
    return learner.net


def test_dyna_learns_the_best_policy_and_its_value(dyna_net):
    line = Line([-1.0, 0.8])
    assert walk(Policy([dyna_net], line.goals), line) == approx([-1.0, 0.8], abs=0.1)
    assert Policy([dyna_net], line.goals).value(line.goals[:, None])[:, 0].tolist() == approx([1 / 0.3] * 2, rel=0.15)


def test_guided_mpc_corrects_a_misled_policy(dyna_net):
    line, misled = Line([0.6]), Policy([dyna_net], torch.tensor([[0.3]]))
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


def test_n_step_rows_sum_their_rewards_up_to_a_termination():
    """Two rollouts of four steps. The second terminates in its second step."""
    steps = []
    for step, goes_on in enumerate(([1.0, 1.0], [1.0, 0.0], [1.0, 1.0], [1.0, 1.0])):
        obs, reward = torch.full((2, 1), float(step)), torch.full((2,), 10.0**step)
        steps.append(Batch(obs, obs, obs, reward, obs + 1, torch.tensor(goes_on), 0 * reward))
    rows = n_step_batch(steps, 2, discount=0.5)
    assert rows.reward.tolist() == [6, 6, 60, 10, 600]
    assert rows.bootstrap.tolist() == [0.5, 0, 0.5, 0, 0.5]
    assert (rows.next_obs - rows.obs).unique().tolist() == [2]


def test_each_net_of_a_team_learns_from_its_own_rows_alone():
    nets, best = (
        [ActorCritic(1, 1, 1, 32, torch.Generator().manual_seed(0)) for _ in range(2)],
        torch.tensor([-0.5, 0.5]),
    )
    generator, team = torch.Generator().manual_seed(0), Team(nets)
    action, zeros = 2 * torch.rand(4000, 2, 1, generator=generator) - 1, torch.zeros(4000, 2, 1)
    pool = Batch(zeros, zeros, action, -4 * (action[..., 0] - best).square(), zeros, zeros[..., 0], zeros[..., 0])
    learn_from(SAC(team, LearnerSettings(32, learning_rate=1e-2)), pool, range(400), 400, generator)
    team.hand_back()
    assert [net.act(zeros[0, :1], zeros[0, :1]).item() for net in nets] == pytest.approx(best.tolist(), abs=0.15)


def test_policies_side_by_side_act_and_value_as_each_does_alone():
    generator = rng()
    nets, tasks = [ActorCritic(3, 2, 2, 8, generator) for _ in range(3)], torch.randn(3, 2, generator=generator)
    nets[1].reward_scale.fill_(5)
    obs, together = torch.randn(2, 3, 4, 3, generator=generator), Policy(nets, tasks)
    for task, net in enumerate(nets):
        state = net.state(obs[:, task], tasks[task].expand(2, 4, -1))
        mode = net.gaussian(state)[0].tanh()
        torch.testing.assert_close(together.action(obs)[:, task], mode)
        torch.testing.assert_close(together.value(obs)[:, task], net.q(state, mode).amin(0) * net.reward_scale)
