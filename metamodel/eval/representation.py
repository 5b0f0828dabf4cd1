"""What the encoder's z says about the task, and what it says about the behaviour. Nothing is chosen by this."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..collect.dataset import Dataset
from ..data.sampler import Spans
from ..methods.model_free import Trained
from .protocol import task_set
from .trials import Record, as_states

PROBE_EPISODES = 160  # evenly spaced through the training tasks' logs
RIDGES = np.logspace(-4, 3, 15)


def diagnose(model: Trained, dataset: Dataset, records: Mapping[str, Sequence[Record]]) -> dict[str, Any]:
    z = {name: np.array([record["z"] for record in some]) for name, some in records.items() if name != "few_shot"}
    both = np.concatenate([z["iid"], z["behavior_ood"]])
    axes = np.linalg.svd(both - both.mean(0), full_matrices=False)[2][:2]
    # The true parameters of a user's own logs are unknown.
    probe = _probe_scores(model, dataset, z) if dataset.is_learned_from else {}
    return {
        "probe_r2": probe,
        "behaviour_shift": behaviour_shift(z["iid"], z["behavior_ood"]),
        "map": {name: ((z[name] - both.mean(0)) @ axes.T).round(4).tolist() for name in ("iid", "behavior_ood")},
    }


def behaviour_shift(own: np.ndarray, other: np.ndarray) -> float | None:
    """The mean distance that z [tasks, z] moves with the policy, over the mean distance between two tasks."""
    apart = np.linalg.norm(own[:, None] - own, axis=-1).sum() / (len(own) * (len(own) - 1))
    return float(np.linalg.norm(own - other, axis=-1).mean() / apart) if apart else None


def linear_probe(z: np.ndarray, truth: np.ndarray, groups: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """Predictions at `tested`, by the ridge regression that best predicts groups of rows that it was not shown."""

    def predict(rows: np.ndarray, at: np.ndarray, ridge: float) -> np.ndarray:
        x, y = z[rows] - z[rows].mean(0), truth[rows]
        penalty = (ridge * np.square(x).sum() / x.shape[1] + 1e-12) * np.eye(x.shape[1])
        return (at - z[rows].mean(0)) @ np.linalg.solve(x.T @ x + penalty, x.T @ (y - y.mean(0))) + y.mean(0)

    folds = [groups % 4 == fold for fold in np.unique(groups % 4)]
    errors = [sum(np.square(predict(~out, z[out], ridge) - truth[out]).sum() for out in folds) for ridge in RIDGES]
    return predict(np.ones(len(z), bool), tested, RIDGES[np.argmin(errors)])


@torch.no_grad()
def _probe_scores(model: Trained, dataset: Dataset, z: Mapping[str, np.ndarray]) -> dict[str, float]:
    """1 less the probe's squared error over the training tasks' variance."""
    logs, benchmark = dataset.cut.logs, dataset.benchmark
    spans = Spans.of(logs, *logs.episodes)
    chosen = torch.linspace(0, len(spans.starts) - 1, min(PROBE_EPISODES, len(spans.starts))).round().long()
    starts, ends = spans.starts[chosen], (spans.starts + spans.lengths)[chosen]
    episodes = as_states(model, [logs.data.rows(slice(a, b)) for a, b in zip(starts, ends, strict=True)])
    known = torch.stack([*map(model.encode, episodes)])
    truth = benchmark.features("train")[logs.task_of(starts)].double().numpy()
    # With few tasks, leaving some out would leave nothing to tell apart.
    groups = logs.task_of(starts).numpy() if logs.task_count >= 8 else np.arange(len(starts))
    predicted = linear_probe(known.double().numpy(), truth, groups, np.concatenate(list(z.values())))
    errors = {
        name: np.square(part - benchmark.features(task_set(name)).numpy()).mean()
        for name, part in zip(z, np.split(predicted, len(z)), strict=True)
    }
    return {name: float(1 - error / max(truth.var(0).mean(), 1e-12)) for name, error in errors.items()}
