"""Prediction on a real robot's logs, on terrains that training never showed."""

from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import metamodel
from metamodel.report.prediction_tables import PREDICTORS
from metamodel.run.pipeline import evaluate_on_logs

from .timing import Figures, Mean

HUSKY = Path(__file__).parent.parent / "examples" / "husky.csv"
SETTINGS = {  # those of docs/real-logs.md
    "columns": {"obs": ["yaw_rate", "current_*"], "action": ["wheel_*"], "task": "terrain", "episode": "run"},
    "model": {"updates": 1500, "width": 64, "depth": 2},
}


def husky() -> Figures:
    """The Husky's yaw rate 6 steps ahead: root mean squared error in rad/s, over 3 training seeds"""
    logs, errors = pd.read_csv(HUSKY), defaultdict(list)
    is_new = logs.terrain.isin(["ice", "snow"])
    for seed in range(3):
        with TemporaryDirectory() as name:
            run, new = Path(name) / "run", Path(name) / "new.csv"
            logs[is_new].to_csv(new, index=False)
            model = metamodel.train(run, data=logs[~is_new], seed=seed, quiet=True, policy={"updates": 8}, **SETTINGS)
            for terrain, scores in evaluate_on_logs(run, run, model.config, new, False)["tasks"].items():
                for predictor, label in PREDICTORS.items():
                    errors[f"{terrain}: {label}"].append(scores["rms"]["6"][predictor][0])
    return {name: Mean.of(values) for name, values in errors.items()}
