"""The encoder, the ensemble and the search for structure on small problems with known answers."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from pytest import approx

from metamodel.adapt.estimator import Estimator
from metamodel.config import AdaptSettings, Config, ModelSettings
from metamodel.data.logs import Logs, Transitions
from metamodel.data.sampler import Sampler
from metamodel.eval import quality
from metamodel.model.domain import Domain
from metamodel.model.dynamics import TaskDynamics
from metamodel.model.linear import LinearModel
from metamodel.model.task import TaskSpace, Thresholds, wired
from metamodel.run.folder import Run
from metamodel.train.model import learn_model
from metamodel.train.structure import choose_structure, probe_errors

NOISE = 0.05
SMALL = ModelSettings(probe_updates=200, updates=700, width=32, depth=2, z_size=4, encoder_width=32, learning_rate=8e-3)
EVEN = dict.fromkeys(("shared", "weights", "goal", "free"), 1.0)
FREE_PHYSICS = {"reward": EVEN, "poorest_reward": EVEN, "dynamics": {"shared": 2.0, "gain": 1.0}}


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def rows(count, generator, gain=1.0, reward=lambda x: x):
    """x' = x + gain * a + noise, in episodes of 50 steps."""
    obs, action = 2 * torch.rand(2, count, 1, generator=generator) - 1
    next_obs = obs + gain * action + NOISE * torch.randn(count, 1, generator=generator)
    ends = torch.arange(count) % 50 == 49
    return Transitions(obs, action, reward(next_obs[:, 0]), next_obs, torch.zeros_like(ends), ends)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """On gains from 0.5 to 1.5."""
    generator = rng()
    logs = Logs.of([rows(2000, generator, gain) for gain in torch.linspace(0.5, 1.5, 8)])
    run = Run(tmp_path_factory.mktemp("model"), Config(model=SMALL), quiet=True)
    return learn_model(run, logs, None, torch.device("cpu"))


def by_z_alone(world, space, context, fit=True):
    linear, settings = LinearModel.of(world.domain, Logs.of([context])), AdaptSettings(fit=fit, correct=False)
    return Estimator(world, space, linear, np.inf, settings, Thresholds()).infer(context)


def conditioned(trained, gain, fit=True):
    world, space = trained
    estimate = by_z_alone(world, space, rows(100, rng(1), gain), fit)
    return TaskDynamics(world, space.z(estimate.task[None]), [estimate])


def predicted_gain(dynamics):
    return dynamics.step([0.0], [0.8]).next_obs.item() / 0.8


def test_the_logs_linear_model_is_least_squares(trained):
    world, logs = trained[0], Transitions.join([rows(500, rng(1), gain=0.5), rows(500, rng(2), gain=1.0)])
    x = torch.cat([world.domain.inputs(logs.obs, logs.action), torch.ones(logs.size, 1)], dim=1)
    expected = np.linalg.lstsq(x.numpy(), world.domain.change.clipped(logs.next_obs - logs.obs).numpy())[0]
    assert LinearModel.of(world.domain, Logs.of([logs])).weights.numpy() == approx(expected, abs=1e-3)


@pytest.mark.parametrize(("refine", "least", "most"), [(True, 0.42, 0.58), (False, 0.65, 1.5)])
def test_a_motor_gets_no_credit_for_the_task_that_its_commands_give_away(refine, least, most, tmp_path):
    """Each task has a drift that its expert goes along with, and that a short context only hints at."""
    generator, tasks = rng(), []
    for drift in torch.linspace(-1, 1, 12):
        own = rows(1000, generator)
        action, noise = 0.3 * torch.randn(2, 1000, 1, generator=generator) + drift
        next_obs = own.obs + 0.5 * action + noise
        tasks.append(own._replace(action=action, next_obs=next_obs, reward=next_obs[:, 0]))
    run = Run(tmp_path, Config(model=replace(SMALL, updates=400, context_rows=1, refine=refine)), quiet=True)
    run.save("structure", {}, FREE_PHYSICS)
    world, space = learn_model(run, Logs.of(tasks), None, torch.device("cpu"))
    usual = torch.linspace(-1, 1, 12).view(12, 1, 1)
    step = TaskDynamics(world, space.z(space.anchors)).step([0.0], usual + torch.tensor([[-0.2], [0.2]]))
    low, high = step.next_obs[..., 0].mean(0)
    assert least < (high - low) / 0.4 < most


def test_the_task_is_found_in_the_dynamics_along_one_direction(trained):
    world, space = trained
    assert (world.structure, space.size) == (("gain", "shared"), 1)


@pytest.mark.parametrize("gain", [0.7, 1.3])
def test_the_encoder_alone_tells_unseen_tasks_apart(trained, gain):
    assert predicted_gain(conditioned(trained, gain, fit=False)) == approx(gain, abs=0.1)


def test_the_encoder_ignores_the_order_and_the_length_of_a_context(trained):
    world, context = trained[0], rows(30, rng(2))
    shuffled = context.rows(torch.randperm(30, generator=rng()).repeat(3))
    torch.testing.assert_close(world.encode(shuffled), world.encode(context))


def test_the_fit_extrapolates_where_the_encoder_does_not(trained):
    fitted, encoded = (abs(predicted_gain(conditioned(trained, 2.2, fit)) - 2.2) for fit in (True, False))
    assert fitted < 0.1
    assert encoded > 3 * fitted


def test_the_warning_marks_only_the_task_outside_the_range(trained):
    assert [conditioned(trained, gain).novelty.out_of_depth for gain in (1.0, 2.2)] == [False, True]


def test_noise_is_aleatoric_and_unseen_states_are_epistemic(trained):
    dynamics = conditioned(trained, 1.0)
    seen, unseen = (dynamics.predict([x], [0.3]) for x in (0.0, 5.0))
    assert seen.aleatoric[0].sqrt().item() == approx(NOISE, rel=0.25)
    assert seen.epistemic[0] < 0.2 * seen.aleatoric[0]
    assert unseen.epistemic[0] > 10 * seen.epistemic[0]
    assert quality.coverage(dynamics, rows(2000, rng(3))) == approx(0.9, abs=0.06)


def test_a_particle_follows_one_member_with_the_models_noise(trained, monkeypatch):
    # In bfloat16, rounding depends on the batch's size by more than the standard error of these means.
    monkeypatch.setattr(trained[0].dynamics.net, "reduced", False)
    dynamics, obs, action = conditioned(trained, 1.0), torch.full((6, 1, 4000, 1), 5.0), torch.zeros(6, 1, 4000, 1)
    drawn = dynamics.roll_out(obs, lambda *_: action, 1, rng(), first=0).next_obs[0]
    members = dynamics.step([5.0], [0.0], member="all").next_obs[[0, 1, 2, 0, 1, 2], 0]
    assert ((drawn.mean((1, 2, 3)) - members).abs() < 4 * drawn.std((1, 2, 3)) / 4000**0.5).all()
    assert drawn.std(2).min() > 0


@pytest.mark.parametrize(
    ("form", "reward"),
    [("weights", lambda x, task: task * x), ("goal", lambda x, task: -(x - task).abs()), ("shared", lambda x, task: x)],
)
def test_the_rewards_form_is_found_from_the_logs(form, reward):
    generator = rng()
    logs = Logs.of([rows(1000, generator, reward=lambda x, t=t: reward(x, t)) for t in torch.linspace(-1, 1, 6)])
    errors = probe_errors(Domain.of(logs.data, generator), Sampler(logs, 0.1), 400, generator, lambda _: None)
    assert choose_structure(errors) == ("gain" if form == "shared" else "shared", form)  # tasks differ somewhere


def test_a_reward_is_not_taken_for_shared_where_behaviour_gives_the_task_away():
    """Forward or backward. But for one poor episode of each task, the logs fit the shared reward |x'|."""
    generator = rng()

    def logged(direction):
        some = rows(9000, generator, reward=lambda x: direction * x)
        good = some.rows((some.reward > 0).nonzero()[:3000, 0])
        return Transitions.join([some.rows(slice(50)), good._replace(truncated=some.truncated[:3000])])

    logs = Logs.of([logged(1), logged(-1)])
    errors = probe_errors(Domain.of(logs.data, generator), Sampler(logs, 0.1), 400, generator, lambda _: None)
    assert choose_structure(errors).reward == "weights"
    assert choose_structure(errors | {"reward": dict.fromkeys(errors["reward"], 0.02)}).reward == "weights"
    # From `reach`, whose reward is flat near the goal. Every form is nearly right there, but only a goal extrapolates.
    flat = {"shared": 0.0168, "weights": 0.0138, "goal": 0.0088, "free": 0.0074}
    assert choose_structure(errors | {"reward": flat}).reward == "goal"


def test_distance_is_from_the_hull_of_the_training_tasks():
    space = TaskSpace(2, 2, 3)
    space.anchors.copy_(torch.tensor([[0.0, 0.0], [2.0, 0.0], [0.0, 2.0]]))
    distances = [space.distance(torch.tensor(task)) for task in ([0.5, 0.5], [2.0, 2.0], [-3.0, -4.0])]
    assert distances == approx([0, 2**0.5, 5], abs=0.01)


def test_held_out_rows_never_reach_training():
    numbered = rows(1000, rng())._replace(reward=torch.arange(1000.0))
    sampler, task = Sampler(Logs.of([numbered]), 0.1), torch.tensor([0])
    train, episode, held = (
        set(draw(task, 5000, rng()).reward.flatten().tolist())
        for draw in (sampler.rows, sampler.episode_rows, sampler.held_out_rows)
    )
    assert len(held) == 100
    assert not held & (train | episode)


def test_a_task_outside_the_range_is_acted_on_through_its_mirror_image(tmp_path):
    """Training goals lie at x > 0, and turning both x and the action round changes nothing."""
    generator = rng()
    logs = Logs.of(
        [rows(2000, generator, reward=lambda x, g=goal: -(x - g).abs()) for goal in torch.linspace(0.4, 0.9, 8)]
    )
    family = SimpleNamespace(
        spaces=[Box(-1, 1, (1,))] * 2, alive_between={}, symmetries=lambda: [(-np.eye(1), -np.eye(1))]
    )
    world, space = learn_model(Run(tmp_path, Config(model=SMALL), quiet=True), logs, family, torch.device("cpu"))
    estimates = {
        goal: by_z_alone(world, space, rows(100, rng(1), reward=lambda x, g=goal: -(x - g).abs()))
        for goal in (0.6, -0.6)
    }
    assert [estimate.symmetry for estimate in estimates.values()] == [0, 1]
    assert [(each.novelty.out_of_depth, each.is_familiar) for each in estimates.values()] == [
        (False, True),
        (True, True),
    ]
    assert estimates[-0.6].novelty.out_of_depth and space.distance(estimates[-0.6].task) < 0.1

    tasks = torch.stack([estimate.task for estimate in estimates.values()])
    dynamics = TaskDynamics(world, space.z(tasks), list(estimates.values()))
    step = dynamics.step(torch.full((2, 1, 1), 0.2), torch.full((2, 1, 1), -0.7))
    assert step.next_obs.flatten().tolist() == approx([-0.5, -0.5], abs=0.05)
    assert step.reward.flatten().tolist() == approx([-1.1, -0.1], abs=0.1)

    net = world.domain.new_policy(space.size + 1, 16, rng())
    same_task = [each._replace(task=tasks[0]) for each in estimates.values()]
    plain, mirrored = wired(net, world, space, same_task).act([[0.3], [-0.3]])
    assert plain != 0 and mirrored == approx(-plain)
