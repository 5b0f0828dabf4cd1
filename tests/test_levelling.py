"""Stages stop once they have levelled off, and not before."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from small_runs import POINT, command, outcome, results

from metamodel import levelling
from metamodel.collect import collector
from metamodel.collect.dataset import Dataset
from metamodel.levelling import Budget
from metamodel.run.folder import Run, stored_config
from metamodel.train import rounds

# Measured: a SAC's returns on a pendulum, and models' held-out errors on the hopper and on a crippled cheetah.
PENDULUM = [-1215, -1357, -616, -223, -167, -183, -179, -198, -168, -164, -193, -186, -199, -194, -259, -178, -211]
HOPPER = [0.0907, 0.0621, 0.0517, 0.0429, 0.0364, 0.034, 0.0327, 0.0298, 0.0287, 0.0267, 0.0273, 0.0267, 0.0263]
CHEETAH = [0.01387, 0.00804, 0.00634, 0.00525, 0.00486, 0.00443, 0.00422, 0.00418]


def spent(scores, untrained, most):
    budget = Budget(most, untrained)
    for step, score in enumerate(scores, start=1):
        budget.record(step, score, grain=1)
    return budget


def test_a_flat_curve_stops_after_annealing():
    budget = spent(PENDULUM, PENDULUM[0], 150)
    assert budget.levelled_at < budget.end < 25
    rates = [budget.annealing(step) for step in range(budget.levelled_at, budget.end + 1)]
    assert rates == sorted(rates, reverse=True) and rates[0] == 1 and rates[-1] < 0.1


@pytest.mark.parametrize("errors", [HOPPER, CHEETAH])
def test_a_model_that_still_improves_goes_on(errors):
    assert spent(-np.sqrt(errors), -1, 3 * len(errors)).levelled_at is None


@pytest.mark.parametrize("seed", range(5))
def test_noise_stops_neither_slow_progress_nor_a_stage_that_has_yet_to_learn(seed):
    noise = np.random.default_rng(seed).normal(size=100)
    assert spent(noise, 0, 100).levelled_at is None
    assert spent(noise + 10 * np.sqrt(np.arange(100)), 0, 100).levelled_at is None


def test_a_run_that_levels_off_is_whole_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(levelling, "has_levelled_off", lambda scores, _: len(scores) >= 4)
    monkeypatch.setattr(rounds, "ROUND", 2)
    monkeypatch.setattr(rounds, "SAVE_INTERVAL", 0)
    settings = (
        "collect.steps=6000",
        "collect.steps_per_update=200",
        "model.updates=40",
        "evaluation.planners=['policy']",
    )
    words = "train", *POINT, "--quality", "mixed", *(f"--set={each}" for each in settings)

    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "one"))
    command(*words, "--out", tmp_path / "whole")
    dataset = Dataset(stored_config(tmp_path / "whole"))
    assert dataset.logs.data.size == 3000 and results(tmp_path / "whole")["rows"]
    first, second, third = (net.actor.flat for net in dataset.checkpoints("train"))
    assert not torch.equal(first, second) and not torch.equal(second, third)
    assert "stopped after 10 of 40 updates" in (tmp_path / "whole" / "log.txt").read_text()

    stops, train_stage, save = {("train", 1), ("model", 4)}, collector.train_stage, Run.save

    def stop_once(*place):
        if place in stops:
            stops.remove(place)
            raise KeyboardInterrupt

    def save_and_stop(run, stage, tensors, metadata):
        save(run, stage, tensors, metadata)
        stop_once(stage, len(metadata.get("history", [])))

    monkeypatch.setattr(
        collector, "train_stage", lambda job, *rest: stop_once(job.name, rest[0]) or train_stage(job, *rest)
    )
    monkeypatch.setattr(Run, "save", save_and_stop)
    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "other"))
    for _ in range(2):  # each just as annealing begins
        with pytest.raises(SystemExit):
            command(*words, "--out", tmp_path / "stopped")
    command(*words, "--out", tmp_path / "stopped")
    assert not stops and outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")

    assert Dataset(replace(dataset.config, level_off=False)).missing()
