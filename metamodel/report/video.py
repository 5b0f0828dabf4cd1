"""Film a planner in one in-range task, and in one from each test range."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ..collect.benchmark import Benchmark
from ..collect.collector import complete
from ..collect.dataset import Dataset
from ..collect.simulators import Simulators
from ..config import Config, Planner, check_planners
from ..envs.family import flattened
from ..envs.tasks import distance_from_training, task_text
from ..errors import MetamodelError
from ..eval.agents import prepared, side_by_side
from ..eval.protocol import conditions_of, trials
from ..eval.trials import as_states, play
from ..meta_model import MetaModel
from ..methods.model_free import Trained, load_trained
from ..progress import Progress
from ..run.evaluating import dataset_to_test
from ..run.resources import Resources
from .camera import Camera, mujoco_model
from .gl import start_gl, users_backend


def film(run: Path, out: Path, config: Config, planner: Planner | None) -> dict[Path, str]:
    """One GIF a condition, in `out`, each with its task. Whatever stops it from drawing is reported first."""
    model = replace(trained := load_trained(run), config=config)
    check_planners(config, [planner or model.default_planner])
    if gl_is_chosen := bool(users_backend()):
        start_gl()  # first, because importing MuJoCo under a broken setting ends in a traceback
    if (dataset := dataset_to_test(trained, config)) is None:
        raise MetamodelError(f"{run} was trained without --env, so there is no environment to film")
    _test_shot(dataset.benchmark, gl_is_chosen)
    out.mkdir(parents=True, exist_ok=True)

    planner, progress, tasks = planner or model.default_planner, Progress(), {}
    paths = {name: out / f"{name}-{planner}.gif" for name in conditions_of(dataset) if name != "behavior_ood"}
    with Resources().open(config) as workers:
        complete(dataset, workers, progress)
        with progress.stage("filming", len(paths)) as advance:
            for condition, path in paths.items():
                tasks[path] = _film_episode(model, dataset, condition, planner, path)
                advance(1)
    return tasks


def _test_shot(benchmark: Benchmark, gl_is_started: bool) -> None:
    family = benchmark.family
    with closing(family.make_rendering(family.unpack(benchmark.tasks["iid"][0]))) as env:
        if mujoco_model(env) and not gl_is_started:
            start_gl()
        try:
            Camera(env, "").reset(seed=0)
        except Exception as error:
            raise MetamodelError(f"{type(family).__name__} cannot be filmed: {str(error) or repr(error)}") from error


@torch.no_grad()
def _film_episode(model: Trained, dataset: Dataset, condition: str, planner: Planner, path: Path) -> str:
    """The task, its context and its start state are those of the evaluation. Returns the task, in words."""
    trial, family = trials(dataset, condition, model.config.seed)[0], dataset.benchmark.family
    # The middle task by distance from training, so that the film shows neither the easiest nor the hardest.
    chosen = np.argsort(distance_from_training(family, dataset.benchmark.split, trial.tasks))[len(trial.tasks) // 2]
    context = as_states(model, trial.contexts(Simulators(family, trial.tasks)))[chosen]
    seed = trial.seeds("adapt")[chosen]
    if isinstance(model, MetaModel):
        agent = side_by_side(model, planner, [prepared(model, model.infer(context), context, seed)], seed)
    else:
        agent = model.backbone.agent([context])

    task, name = family.unpack(trial.tasks[chosen]), task_text(family, trial.tasks[chosen])
    place = "in range" if condition == "iid" else "out of range"
    caption = f"{planner}, {place}: {name}"
    simulators = Simulators(family, trial.tasks[[chosen]])
    with closing(Camera(flattened(family.make_rendering(task)), caption)) as camera:
        simulators.envs[0].env = camera
        play(agent, simulators, [trial.seeds(0)[chosen]])
        camera.save(path)
    return name
