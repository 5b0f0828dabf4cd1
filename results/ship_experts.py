"""`make experts` trains the behaviour policies and oracles in configs/experts, by the recipes beside them.

Each is an online SAC that is told its task, on ever fresh draws from one range. Finished ones are kept in
runs/experts and are not trained again. Name families to remake those alone.
"""

import os
import shutil
import sys
import tomllib
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from ppo import polish

from metamodel.collect.benchmark import FULL_SCALE_FEATURES, scaled_features, shipped_scale
from metamodel.collect.replay import Replay
from metamodel.collect.sac import fit_obs_scaler, new_behaviour_policy
from metamodel.collect.shipped import CHECKPOINTS, ORACLE_CHECKPOINTS, WIDTH, expert_path, read_checkpoints
from metamodel.collect.simulators import Simulators, random_actions
from metamodel.config_files import overlay
from metamodel.data.logs import Transitions
from metamodel.envs import Family
from metamodel.envs.registry import find_family
from metamodel.envs.tasks import draw_tasks
from metamodel.planners.actor_critic import ActorCritic
from metamodel.planners.sac import SAC, learn_from
from metamodel.planners.settings import LearnerSettings
from metamodel.seeds import numpy_rng, torch_rng
from metamodel.storage import Tensors, nested, section, write_tensors
from metamodel.workers import open_workers

RECIPES = tomllib.loads(expert_path("", "").with_name("recipes.toml").read_text(encoding="utf-8"))
WARM_UP, ROUND, TASK_STEPS = 200, 20, 400  # steps of each simulator: before updates, between them, and in one task
PPO_ENVS = 100
REPLAY_ROWS = 1_000_000
SCALING_SHARE = 0.08  # of the training, during which the scales of observations and rewards follow the replay
INHERITED = 4  # early checkpoints that the paper split's behaviour policy takes from the one it starts from


@dataclass(frozen=True)
class Recipe:
    start: str = ""
    """The range whose expert this one goes on from."""
    mirror: int = 0
    """The family's symmetry through which it sees that expert, counting from 1."""
    negated: tuple[int, ...] = ()
    """The task's features whose sign that symmetry changes."""
    steps: int = 1_000_000
    num_envs: int = 50
    steps_per_update: int = 5
    n_step: int = 3
    start_entropy: float = 0.0
    alive_bonus: float = 0.0
    ends_at_fall: bool = True
    """An episode ends when the robot falls, so that it learns no crawl."""
    ppo_steps: int = 0
    """Further steps of PPO, after SAC's."""
    told: tuple[int, ...] = ()
    """If most features do nothing, those that act. They alone are shown, at full scale."""
    learner: LearnerSettings = field(default_factory=lambda: LearnerSettings(WIDTH, batch=256))


@torch.no_grad()
def train(family: Family, within: str, recipe: Recipe, start: Tensors) -> Iterator[Tensors]:
    """The weights at first, and after each draw of tasks."""
    split, scale = family.splits["paper" if within == "paper" else "ood"], shipped_scale(family)
    generator, rng, settings = torch_rng("expert", within), numpy_rng("expert", within), recipe.learner
    net = new_behaviour_policy(family, family.features(scale).shape[1], WIDTH, generator)
    net.load_state_dict(net.state_dict() | start)
    if recipe.mirror:
        fold_mirror(net, family, recipe.mirror - 1, list(recipe.negated))
    gain = torch.ones(family.features(scale).shape[1])
    if recipe.told:
        gain[:], gain[list(recipe.told)] = 0, (len(gain) / FULL_SCALE_FEATURES) ** 0.5
    if start:
        fold_gain(net, gain.where(gain == 0, 1 / gain))
    learner, replay = SAC(net, settings), Replay(family, recipe.num_envs, REPLAY_ROWS // recipe.num_envs)
    total, updates = recipe.steps // recipe.num_envs, ROUND * recipe.num_envs // recipe.steps_per_update
    length, uniform = max(TASK_STEPS, family.episode_steps), random_actions(family, generator)

    def advance(simulators: Simulators, features: torch.Tensor) -> tuple:
        obs, noise = torch.from_numpy(simulators.obs), torch.randn(len(features), size, generator=generator)
        step = simulators.step(net.act(obs, features, noise) if start or replay.added >= WARM_UP else uniform(obs))
        fallen = step.terminated | torch.from_numpy(recipe.ends_at_fall & family.has_fallen(step.next_obs.numpy()))
        simulators.restart((fallen | step.truncated).numpy(), rng)
        return step._replace(reward=step.reward + recipe.alive_bonus, terminated=fallen)

    def draw(count: int) -> tuple[Simulators, torch.Tensor]:
        simulators = Simulators(family, draw_tasks(family, split, count, rng, within))
        simulators.restart([True] * count, rng)
        return simulators, gain * scaled_features(family, scale, simulators.tasks)

    def weights() -> Tensors:
        return fold_gain(deepcopy(net), gain).state_dict()

    size = family.spaces[1].shape[0]
    yield weights()
    while replay.added < total:
        simulators, features = draw(recipe.num_envs)
        replay.set_tasks(features)
        for age in range(ROUND, length + 1, ROUND):
            steps = Transitions.stack([advance(simulators, features) for _ in range(ROUND)])
            steps.truncated[:, -1] |= age + ROUND > length
            replay.add(steps)
            if replay.added < WARM_UP:
                continue
            pool = replay.sample(updates * settings.batch, recipe.n_step, settings.discount, generator)
            if not start and replay.added <= max(WARM_UP, SCALING_SHARE * total):
                fit_obs_scaler(net, pool.obs)
                net.reward_scale.copy_(pool.reward.square().mean().sqrt() / recipe.n_step)
            cooled = min(1, replay.added / (0.7 * total))
            entropy = recipe.start_entropy + cooled * (settings.entropy - recipe.start_entropy)
            learner.settings, done = replace(settings, entropy=entropy), (replay.added - WARM_UP) // ROUND * updates
            learn_from(learner, pool, range(done, done + updates), (total + length) // ROUND * updates, generator)
        yield weights()
    for _ in polish(net, lambda: draw(PPO_ENVS), recipe.ppo_steps // (PPO_ENVS * family.episode_steps), generator):
        yield weights()


def fold_gain(net: ActorCritic, gain: torch.Tensor) -> ActorCritic:
    """Makes it do for plain features what it did for features times `gain`."""
    first = len(net.obs_scaler.mean)
    for part in (net.actor, net.critics):
        part.layers(part.flat)[0][0][:, first : first + len(gain)] *= gain[:, None]
    return net


def fold_mirror(net: ActorCritic, family: Family, mirror: int, negated: list[int]) -> None:
    """Makes it do in each task what it did in that task's mirror image. The maps must be signed permutations."""
    obs_map, action_map = (torch.tensor(each, dtype=torch.float32) for each in family.symmetries()[mirror])
    known, size = torch.tensor(family.features(shipped_scale(family))[:, negated]).float(), len(obs_map)
    net.obs_scaler.mean, net.obs_scaler.std = net.obs_scaler.mean @ obs_map, net.obs_scaler.std @ obs_map.abs()
    for part in (net.actor, net.critics):
        (weight, bias), rows = part.layers(part.flat)[0], [size + feature for feature in negated]
        weight[:, :size] = obs_map.T @ weight[:, :size]
        bias -= (2 * known.mean(0) / known.std(0))[None] @ weight[:, rows]
        weight[:, rows] *= -1
    weight = net.critics.layers(net.critics.flat)[0][0][:, -len(action_map) :]
    weight[:] = action_map.T @ weight
    for part in net.actor.layers(net.actor.flat)[-1]:
        part[:] = part @ torch.block_diag(action_map, action_map.abs())


def store(path: Path, within: str, history: list[Tensors], parent: Path | None) -> None:
    """Checkpoints lie closer together early on, when the policy changes fastest."""
    count = {"train": CHECKPOINTS, "paper": CHECKPOINTS - INHERITED}.get(within, ORACLE_CHECKPOINTS)
    kept = [history[round((len(history) - 1) * (1 - k / (CHECKPOINTS - 1)) ** 2)] for k in reversed(range(count))]
    if within == "paper" and parent:
        kept = [section(f"checkpoint.{k}", read_checkpoints(parent, CHECKPOINTS)) for k in range(INHERITED)] + kept
    tensors = {
        name: tensor.half() if name.endswith("flat") else tensor.clone()
        for place, weights in enumerate(kept)
        for name, tensor in nested(f"checkpoint.{place}", weights).items()
        if "critics" not in name or place == len(kept) - 1
    }
    write_tensors(path, "policies", tensors, {"checkpoints": len(kept)})


def remake(env: str, folder: Path) -> list[Path]:
    """A range's recipe is laid over that of `train`."""
    paths = {within: folder / expert_path(env, within).name for within in RECIPES[env]}
    for within, table in RECIPES[env].items():
        if not paths[within].exists():
            recipe = overlay(Recipe(), RECIPES[env]["train"], table)
            parent = paths.get(recipe.start)
            start = section("checkpoint.0", read_checkpoints(parent, 1)) if parent else {}
            store(paths[within], within, list(train(find_family(env), within, recipe, start)), parent)
    return list(paths.values())


if __name__ == "__main__":
    (finished := Path("runs/experts").absolute()).mkdir(parents=True, exist_ok=True)
    with open_workers(os.cpu_count() or 1) as workers:
        for name in sys.argv[1:] or RECIPES:
            workers.submit(name, remake, name, finished)
        for name, made in workers.results():
            for file in made:
                shutil.copyfile(file, expert_path(name, "").with_name(file.name))
            print(f"{name}: done")
