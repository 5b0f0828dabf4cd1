"""The other methods' losses and measures, against values worked out by hand."""

from math import e, exp, log

import numpy as np
import pytest
import torch
from pytest import approx

from metamodel.config import Config
from metamodel.config_files import overlay
from metamodel.data.history import Layout
from metamodel.data.logs import Logs, Transitions
from metamodel.data.sampler import Sampler, sums_to_go
from metamodel.eval.representation import behaviour_shift, linear_probe
from metamodel.methods import Contexts, Setup
from metamodel.methods.corro import info_nce
from metamodel.methods.csro import club
from metamodel.methods.macaw import Macaw, Rows, awr_loss
from metamodel.methods.registry import OBJECTIVES
from metamodel.methods.transformer import Transformer
from metamodel.model.domain import Domain
from metamodel.planners.actor_critic import ActorCritic
from metamodel.planners.sac import BRAC, SAC, Batch, dual_kl
from metamodel.planners.settings import LearnerSettings
from metamodel.run.folder import Run
from metamodel.train.model_free import learn_encoder

FOCAL_AT_ZERO = 0.001**0.5 + 10


def rng():
    return torch.Generator().manual_seed(0)


def steady_logs():
    """Three tasks. Every step takes action 0.5, moves by 2 and earns 3; the domain below scales nothing."""
    ones, ends = torch.ones(20, 1), torch.arange(20) % 10 == 9
    return Logs.of([Transitions(0 * ones, ones / 2, 3 * ones[:, 0], 2 * ones, torch.zeros_like(ends), ends)] * 3)


def zeroed(module):
    for weight in module.parameters():
        weight.data.zero_()
    return module


@pytest.mark.parametrize(
    ("method", "progress", "expected"),
    [
        ("focal", 1, FOCAL_AT_ZERO),
        ("csro", 1, FOCAL_AT_ZERO),
        ("unicorn-ss", 1, 2**2 + 3**2 + 0.5 * FOCAL_AT_ZERO),
        ("unicorn-sup", 1, log(3)),
        ("corro", 0, 0.5 * (2**2 + 3**2) / 0.2**2),
        ("corro", 1, log(17)),
    ],
)
def test_objectives_whose_networks_give_zero(method, progress, expected):
    config, domain = overlay(Config(), {"model": {"focal_weight": 0.5}}), Domain(Layout(1, 1))
    objective = zeroed(OBJECTIVES[method](Setup(config, domain, 3, rng())))
    contexts = Contexts.draw(objective.encoder, domain, Sampler(steady_logs(), 0.1), config.model, rng(), progress)
    assert objective.loss(contexts).item() == approx(expected, rel=1e-4)


def test_club():
    codes = torch.tensor([[1.0], [-1.0]])
    assert club(codes, codes) == approx(0.5 * (0 + 4) / 2)  # q knows each code
    assert club(codes, torch.zeros(2, 1)) == approx(0)


def test_info_nce():
    anchor, negatives = torch.tensor([[1.0, 0.0]]), torch.tensor([[[0.0, 1.0], [-1.0, 0.0]]])
    assert info_nce(anchor, anchor, negatives, 0.5) == approx(-log(e**2 / (e**2 + 1 + e**-2)))


def test_awr_caps_its_weights():
    action, advantage = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([0.0, 1.0, 50.0])
    assert awr_loss(action, 0 * action, advantage, 0.5) == approx((1 + 4 * e**2 + 9 * 20) / (1 + e**2 + 20))


def test_macaws_inner_step_lowers_both_losses_and_its_rates_learn():
    net = Macaw(overlay(Config(), {"macaw": {"inner_rate": 1e-3}}), Domain(Layout(2, 1)), None, rng())
    rows = Rows(*(torch.randn(shape, generator=rng()) for shape in ((30, 2), (30, 1), (30,))))
    critic, actor = net.adapt(rows)
    advantage = rows.value - net.value(critic, rows.obs)
    assert net.value_loss(critic, rows) < net.value_loss(net.critic.latents, rows)
    assert net.inner_policy_loss(actor, rows, advantage) < net.inner_policy_loss(net.actor.latents, rows, advantage)
    net.outer_loss(rows, rows).backward()
    assert net.critic.log_rates.grad.max() < 0


def test_the_transformers_loss_and_its_causality():
    net, steps = Transformer(Config(), Domain(Layout(1, 1)), None, rng()), torch.randn(1, 8, 4, generator=rng())
    changed = torch.cat([steps[:, :5], -steps[:, 5:]], dim=1)
    moved = (net(steps[:, :5], steps) - net(steps[:, :5], changed)).abs()[0, :, 0] > 1e-6
    assert moved.tolist() == [False] * 5 + [True] * 3
    assert zeroed(net).loss_on(steady_logs())(rng()).item() == approx(0.5**2)
    assert net.targets.unique().tolist() == [30]


def test_sums_to_go_stop_at_each_episodes_end():
    sums = sums_to_go(torch.tensor([1.0, 2, 4, 8, 16]), torch.tensor([3, 2]), 0.5)
    assert sums.tolist() == [3, 4, 4, 16, 16]


def test_dual_kl():
    logits = torch.tensor([log(exp(2) - 1)]), torch.tensor([log(exp(0.5) - 1)])  # g is 2 and 0.5
    assert dual_kl(*logits, torch.ones(1)) == approx(log(2) - 0.5 + 1)


def bandit(action):
    """The reward is the action, and nothing follows."""
    zeros = torch.zeros(len(action), 1)
    return Batch(zeros, zeros, action, action[:, 0], zeros, zeros[:, 0], torch.ones(len(action)))


@pytest.mark.parametrize(("weight", "low", "high"), [(0, 0.4, 1), (5, -0.6, -0.1)])
def test_brac_holds_the_policy_near_the_behaviour(weight, low, high):
    generator, net = rng(), ActorCritic(1, 1, 1, 32, rng()).requires_grad_(False)
    learner = BRAC(net, LearnerSettings(width=32, learning_rate=3e-3), weight, generator)
    for step in range(800):
        learner.update(bandit(-0.5 + 0.2 * torch.randn(64, 1, generator=generator)), step, generator)
    assert low < net.act(torch.zeros(1, 1), torch.zeros(1, 1)).item() < high


def test_the_critics_loss_reaches_the_task_vector_and_so_an_encoder():
    learner, batch = SAC(ActorCritic(1, 1, 1, 8, rng()), LearnerSettings()), bandit(torch.linspace(-1, 1, 5)[:, None])
    task = torch.ones(5, 1, requires_grad=True)
    learner.critic_loss(batch._replace(task=task), torch.zeros(5, 1)).backward()
    assert task.grad.all()


def test_representation_measures():
    own = np.array([[0.0, 0], [0, 4]])
    assert behaviour_shift(own, own + np.array([1, 0])) == 0.25
    z = np.random.default_rng(0).normal(size=(40, 3))
    predicted = linear_probe(z, 2 * z[:, :1] + 1, np.arange(40), np.array([[3.0, 9, 9]]))
    assert predicted.item() == approx(7, abs=0.02)


def test_a_signed_reward_tells_the_task_under_the_other_tasks_behaviour(tmp_path):
    """Each task's log mostly runs its own way, and is paid its speed in that direction."""
    generator = rng()

    def episodes(direction, speeds):
        obs = torch.randn(len(speeds), 20, 8, generator=generator)
        obs[..., 0] = 0.5 * obs[..., 0] + torch.tensor(speeds)[:, None]
        obs, ends = obs.flatten(0, 1), torch.arange(20 * len(speeds)) % 20 == 19
        return Transitions(obs, obs[:, 1:2], direction * obs[:, 0], obs.roll(1, 1), torch.zeros_like(ends), ends)

    logs = Logs.of([episodes(sign, [-1.0, 1.0, *[7.0 * sign] * 6] * 5) for sign in (-1, 1)])
    domain = Domain.of(logs.data, generator)

    def is_right(signed):
        config = overlay(Config(), {"model": {"signed_reward": signed, "updates": 300, "context_rows": 8}})
        encoder = learn_encoder(Run(tmp_path / str(signed), config, quiet=True), OBJECTIVES["focal"], domain, logs)
        anchors = torch.stack([encoder(domain, task) for task in logs.tasks()])
        shifted = torch.stack([encoder(domain, episodes(sign, [-7.0 * sign])) for sign in (-1, 1)])
        return torch.cdist(shifted, anchors).argmin(1).tolist() == [0, 1]

    for signed in (False, True):
        (tmp_path / str(signed)).mkdir()
        assert is_right(signed) == signed
