"""How well a model predicts logs that it has not learned from."""

from collections.abc import Mapping, Sequence

from ..data.logs import Transitions
from ..eval.prediction import score_predictions
from ..eval.results import Results
from ..eval.trials import Record, model_records
from ..meta_model import MetaModel
from ..seeds import torch_rng
from .folder import Run
from .held_out import HeldOut

NO_VERDICT: Results = {"records": {}, "predictions": {}}


def verdict_on(run: Run, model: MetaModel, spared: Mapping[str, Transitions]) -> Results:
    if not spared:
        return NO_VERDICT
    records, scores = _held_out_records(model, list(spared.values())), predictions(run, model, spared)
    return {"records": {"held_out": records}, "predictions": {"held_out": scores | {"warnings": []}}}


def predictions(run: Run, model: MetaModel, tasks: Mapping[str, Transitions]) -> Results:
    with run.progress.stage("predictions", len(tasks)) as advance:
        return score_predictions(model, tasks, advance)


def _held_out_records(model: MetaModel, tasks: Sequence[Transitions]) -> list[Record]:
    count = max(2 * model.config.tasks.validation_count, len(tasks))
    pairs = HeldOut.of(tasks, count, torch_rng(model.config.seed, "held out"))
    estimates = [*map(model.infer, pairs.contexts)]
    wrong = [*estimates[1:], estimates[0]] if len(tasks) > 1 else []
    records = model_records(model, estimates, wrong, pairs.probes, pairs.contexts)
    for record in records:  # the model that goes on from this one has a task space of its own
        del record["coordinates"]
    return records
