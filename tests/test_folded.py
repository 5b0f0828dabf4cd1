"""The step that planners take against the networks as they are trained."""

import pytest
import torch
from torch.testing import assert_close

from metamodel.config import ModelSettings
from metamodel.data.logs import Transitions
from metamodel.model.conditioned import TaskDynamics
from metamodel.model.domain import Domain
from metamodel.model.world import Structure, WorldModel

FORMS = [("shared", "weights"), ("shared", "goal"), ("gain", "shared"), ("free", "free")]


def untrained(structure, generator):
    obs, action, change = (5 + 3 * torch.randn(200, size, generator=generator) for size in (4, 2, 4))
    never = torch.zeros(200, dtype=torch.bool)
    domain = Domain.of(Transitions(obs, action, obs[:, 0] * 7, obs + change, never, never), generator)
    world = WorldModel(domain, structure, ModelSettings(width=16, z_size=3, precision="float32"), generator)
    for weights in world.requires_grad_(False).parameters():
        weights += 0.2 * torch.randn(weights.shape, generator=generator)
    return world


@pytest.mark.parametrize("forms", FORMS, ids="-".join)
@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.parametrize("rows", [5, 400], ids=["batched products", "fused kernel"])
def test_every_structure_steps_as_it_was_trained(forms, tasks, rows):
    generator = torch.Generator().manual_seed(0)
    world, z = untrained(Structure(*forms), generator), torch.randn(tasks, 3, generator=generator)
    obs, action = (5 + 20 * torch.randn(1, tasks, rows, size, generator=generator) for size in (4, 2))  # some clip

    next_obs = world.domain.advance(obs, world.change(obs, action, z)[0].mean)
    reward = world.domain.reward.restore(world.reward(obs, action, next_obs, z).mean)
    step = TaskDynamics(world, z).step(obs[0], action[0], member="all")
    assert_close((step.next_obs, step.reward), (next_obs, reward), atol=1e-2, rtol=1e-4)


def test_samples_have_the_spread_that_was_learned():
    generator = torch.Generator().manual_seed(0)
    world, z = untrained(Structure("gain", "weights"), generator), torch.ones(1, 3)
    obs, action = torch.full((1, 1, 1, 4), 5.0), torch.full((1, 1, 1, 2), 5.0)
    change = world.change(obs, action, z)[0]
    drawn = TaskDynamics(world, z).step(obs.view(1, 4).expand(4000, -1), action.view(2), "all", True, generator)
    expected = (0.5 * change.log_variance[:, 0, 0]).exp() * world.domain.change.std
    assert_close(drawn.next_obs.std(1), expected, atol=0, rtol=0.05)


def test_a_move_to_another_device_reaches_the_step():
    generator = torch.Generator().manual_seed(0)
    dynamics = TaskDynamics(untrained(Structure("gain", "goal"), generator), torch.ones(1, 3)).to("meta")
    assert dynamics.step(torch.zeros(3, 4), torch.zeros(3, 2)).next_obs.is_meta
