"""The ensemble's step: folding z into the weights, batching tasks and fusing layers change nothing."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from metamodel.config import ModelSettings
from metamodel.data.history import Layout
from metamodel.data.logs import Transitions
from metamodel.model.domain import Domain
from metamodel.model.dynamics import TaskDynamics
from metamodel.model.residual import Residual
from metamodel.model.reward import Outlook, OwnReward
from metamodel.model.task import TaskEstimate
from metamodel.model.world import Structure, WorldModel

FORMS = [("shared", "weights"), ("shared", "goal"), ("gain", "shared"), ("motors", "shared"), ("free", "free")]
PLAIN = Layout(4, 2)


def logs(generator, size=4):
    obs, action, change = (5 + 3 * torch.randn(200, each, generator=generator) for each in (size, 2, size))
    never = torch.zeros(200, dtype=torch.bool)
    return Transitions(obs, action, obs[:, 0] * 7, obs + change, never, never)


def untrained(structure, generator, layout=PLAIN, skip=True):
    domain = Domain.of(logs(generator, layout.size), generator, layout=layout)
    world = WorldModel(domain, structure, ModelSettings(width=16, z_size=3, skip=skip, precision="float32"), generator)
    for weights in world.requires_grad_(False).parameters():
        weights += 0.2 * torch.randn(weights.shape, generator=generator)
    return world


@pytest.mark.parametrize("forms", FORMS, ids="-".join)
def test_a_task_steps_alike_alone_and_among_others(forms):
    """Alone, its gain is folded into the last layer."""
    generator = torch.Generator().manual_seed(0)
    world, z = untrained(Structure(*forms), generator), torch.randn(2, 3, generator=generator)
    obs, action = (5 + 20 * torch.randn(2, 5, size, generator=generator) for size in (4, 2))  # some clip
    together = TaskDynamics(world, z).step(obs, action, member="all")
    alone = TaskDynamics(world, z[1:]).step(obs[1], action[1], member="all")
    ensemble = world.requires_grad_().at(z)
    next_obs = ensemble.step(obs[None], action[None]).next_obs
    reward = world.domain.reward.restore(ensemble.reward(obs[None], action[None], next_obs).mean)
    assert_close((together.next_obs[:, 1], together.reward[:, 1]), alone[:2], atol=1e-2, rtol=1e-4)
    assert_close(together[:2], (next_obs, reward[..., 0]), atol=1e-2, rtol=1e-4)
    assert not torch.equal(alone.reward, TaskDynamics(world, z[:1]).step(obs[1], action[1], member="all").reward)


def test_samples_have_the_spread_that_was_learned():
    generator = torch.Generator().manual_seed(0)
    world, z = untrained(Structure("gain", "weights"), generator), torch.ones(1, 3)
    obs, action = torch.full((1, 1, 1, 4), 5.0), torch.full((1, 1, 1, 2), 5.0)
    change = world.at(z).step(obs, action).change
    drawn = TaskDynamics(world, z).step(obs.view(1, 4).expand(4000, -1), action.view(2), "all", True, generator)
    expected = (0.5 * change.log_variance[:, 0, 0]).exp() * world.domain.change.std
    assert_close(drawn.next_obs.std(1), expected, atol=0, rtol=0.05)


def test_a_move_to_another_device_reaches_the_step():
    generator = torch.Generator().manual_seed(0)
    dynamics = TaskDynamics(untrained(Structure("gain", "goal"), generator), torch.ones(1, 3)).to("meta")
    assert dynamics.step(torch.zeros(3, 4), torch.zeros(3, 2)).next_obs.is_meta


@pytest.mark.parametrize("reward", [None, lambda obs, action, next_obs: (obs + next_obs)[..., 0] * action[..., 1]])
@pytest.mark.parametrize("symmetry", [0, 1])
def test_a_path_is_its_steps_one_by_one(reward, symmetry):
    generator = torch.Generator().manual_seed(0)
    world, z = untrained(Structure("gain", "weights"), generator), torch.randn(2, 3, generator=generator)
    domain = world.domain
    domain.obs_maps, domain.action_maps = (torch.stack([torch.eye(n), torch.eye(n).roll(1, 0)]) for n in (4, 2))
    domain.alive_low[0] = 8
    shapes = (3, 1, 29, 4), (1, 1, 1, 1), (1, 1, 1, 4), (1, 1, 1, 4)
    residual = Residual(*(0.1 * torch.rand(shape, generator=generator) for shape in shapes))
    estimate = TaskEstimate(z[0], torch.eye(2) / 2, z[0], residual, symmetry)
    logged = logs(generator)
    dynamics = TaskDynamics(
        world, z, [estimate] * 2, reward and OwnReward(reward, domain.layout, logged), 0.2, 0, logged
    )
    obs, actions = 3 * torch.randn(2, 9, 4, generator=generator), torch.randn(3, 2, 9, 2, generator=generator)

    path = dynamics.roll_out(obs, lambda step, _: actions[step], 3, with_trust=True)
    assert path.terminated.any() and not path.terminated.all() and path.trust.min() < 0.9
    for index, action in enumerate(actions):
        step = dynamics.step(obs, action)
        assert_close([part[index] for part in path], [*step[:3], step.trust, step.stake], atol=1e-3, rtol=1e-4)
        obs = step.next_obs


@pytest.mark.parametrize("forms", FORMS, ids="-".join)
@pytest.mark.parametrize(("layout", "skip"), [(PLAIN, False), (PLAIN, True), (Layout(2, 2, 1, history=2), True)])
def test_the_folded_step_is_the_mean_of_the_members(forms, layout, skip, monkeypatch):
    """With every correction, and through chunks on both sides of the size at which layers are fused."""
    monkeypatch.setattr("metamodel.model.folded.CHUNK_ROWS", 400)
    generator = torch.Generator().manual_seed(0)
    world = untrained(Structure(*forms), generator, layout, skip)
    domain, z, doubt = world.domain, torch.randn(1, 3, generator=generator), torch.randn(3, 1, 3, generator=generator)
    domain.obs_maps, domain.action_maps = (
        torch.stack([torch.eye(n), torch.eye(n).roll(1, 0)]) for n in (layout.size, 2)
    )
    domain.learns_termination.fill_(True)
    features, outputs = layout.size + 3 + world.dynamics.net.shapes[-2][1], layout.observed
    shapes = (3, 1, features, outputs), (1, 1, 1, 1), (1, 1, 1, outputs), (1, 1, 1, outputs)
    residual = Residual(*(0.1 * torch.rand(shape, generator=generator) for shape in shapes))
    obs, action = (5 + 20 * torch.randn(2, 225, size, generator=generator) for size in (layout.size, 2))  # some clip
    following = {"exogenous": torch.randn(225, 1, generator=generator)} if layout.exogenous else {}
    for estimates in ([], [TaskEstimate(z[0], torch.rand(2, 2, generator=generator), z[0], residual, 1)]):
        dynamics = TaskDynamics(world, z, estimates, doubt=doubt / 4)
        expected = dynamics.step(obs, action.clone().requires_grad_(), **following)  # a gradient rules out fusing
        assert_close(dynamics.for_user().step(obs, action, **following), expected, atol=1e-2, rtol=1e-4)


def test_a_controllers_folded_path_is_the_plain_one():
    generator, layout = torch.Generator().manual_seed(0), Layout(2, 2, 1, history=2)
    world, logged = untrained(Structure("gain", "shared"), generator, layout), logs(generator, layout.size)
    reward = OwnReward(lambda obs, action, next_obs: next_obs[..., 0] * action[..., 1], layout, logged)
    outlook = Outlook(exogenous=torch.randn(4, 1, generator=generator), disturbance=torch.tensor([1.0, -2.0]))
    dynamics = TaskDynamics(world, torch.ones(1, 3), reward=reward).facing(outlook)
    folded, plain = (
        dynamics.roll_out(
            logged.obs[None, :7], lambda step, _: logged.action[None, step : step + 7], 3, with_trust=asks
        )
        for asks in (False, True)
    )
    assert_close(folded[:3], plain[:3], atol=1e-3, rtol=1e-4)


def test_a_step_stakes_its_lead_over_the_worst_reward_of_its_own_task():
    generator = torch.Generator().manual_seed(0)
    world, logged = untrained(Structure("gain", "weights"), generator), logs(generator)
    dynamics = TaskDynamics(world, 3 * torch.randn(2, 3, generator=generator), logged=logged)
    step = dynamics.step(logged.obs.expand(2, -1, -1), logged.action, member="all")
    worst, ordered = (step.reward - step.stake).amax((0, 2)), dynamics.rewards(logged).sort().values
    assert (ordered[:, 0] - 1e-3 <= worst).all() and (worst <= ordered[:, 5]).all() and step.stake.min() >= 0


def test_sampled_paths_have_the_trust_of_their_first_particle():
    generator = torch.Generator().manual_seed(0)
    dynamics = TaskDynamics(untrained(Structure("gain", "shared"), generator), torch.ones(1, 3), tolerated=0.2)
    obs, action = torch.randn(4, 1, 9, 4, generator=generator), torch.randn(4, 1, 9, 2, generator=generator)
    path = dynamics.roll_out(obs, lambda *_: action, 2, generator, 0, with_trust=True)
    expected = torch.stack([dynamics.step(state[0], action[0]).trust for state in (obs, path.next_obs[0])])
    assert expected.min() < 0.9
    assert_close(path.trust, expected[:, None].expand(-1, 4, -1, -1))


@pytest.mark.parametrize("particles", [2, 4, 6])
def test_each_particle_follows_its_own_member(particles, monkeypatch):
    monkeypatch.setattr("metamodel.model.world.Gaussian.sample", lambda self, **_: self.mean)
    generator = torch.Generator().manual_seed(0)
    dynamics = TaskDynamics(untrained(Structure("gain", "weights"), generator), torch.randn(2, 3, generator=generator))
    obs, action = (torch.randn(particles, 2, 5, size, generator=generator) for size in (4, 2))
    path = dynamics.roll_out(obs, lambda *_: action, 2, generator, first=1)
    for index in range(particles):
        step = dynamics.step(path.next_obs[0, index], action[index], member=(1 + index) % 3)
        assert_close((path.next_obs[1, index], path.reward[1, index]), step[:2], atol=1e-3, rtol=1e-4)


def test_a_copy_can_be_made_after_a_large_step():
    generator = torch.Generator().manual_seed(0)
    dynamics = TaskDynamics(untrained(Structure("gain", "goal"), generator), torch.ones(1, 3))
    obs, action = torch.randn(400, 4, generator=generator), torch.zeros(2)
    assert_close(dynamics.step(obs, action), deepcopy(dynamics).step(obs, action))
