"""Plain glitches are left out, and rare true events stay."""

import numpy as np
import pandas as pd
import pytest
import torch
from doc_blocks import ROOT

from metamodel.data.arrays import as_transitions
from metamodel.data.doubts import noting_doubts
from metamodel.data.glitches import without_glitches

STEPS = 300
ROW = np.arange(STEPS + 1)


def log(seed=0):
    """A noisy tank at about 50 degrees, and a slow swing."""
    random = np.random.default_rng(seed)
    action, obs = random.uniform(0, 1, STEPS + 1), np.full((STEPS + 1, 2), 50.0)
    for step in range(STEPS):
        obs[step + 1, 0] = 0.95 * obs[step, 0] + 1.5 + 2 * action[step]
    obs[:, 1] = np.cos(ROW / 9)
    return {"obs": obs + random.normal(0, 0.003, obs.shape), "action": action, "reward": random.normal(size=STEPS + 1)}


def transitions(obs, action, reward):
    return as_transitions("log", obs[:-1], action[:-1], reward[:-1], obs[1:])


def cleaned(rows):
    with noting_doubts() as doubts:
        kept = without_glitches("log", rows)
    return kept, doubts


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("key", "place", "value", "lost"),
    [
        ("obs", (40, 0), 65535, [39, 40]),
        ("obs", (0, 1), 700, [0]),
        ("obs", (STEPS, 1), -1e30, [STEPS - 1]),
        ("obs", (slice(40, 70), 0), -9999, range(39, 70)),
        ("obs", (slice(40, 43), 0), 0, range(39, 43)),
        ("obs", (57, 1), 0, [56, 57]),  # within the column's range
        ("obs", 57, 0, [56, 57]),
        ("obs", ([20, 22, 90, 150, 200], 0), 0, [19, 20, 21, 22, 89, 90, 149, 150, 199, 200]),
        ("action", 40, 12, [40]),
        ("reward", 40, 65535, [40]),
    ],
)
def test_a_glitch_costs_the_steps_that_hold_it(key, place, value, lost, shuffled):
    spoilt = log()
    spoilt[key][place] = value
    order = torch.randperm(STEPS, generator=torch.Generator().manual_seed(0)) if shuffled else torch.arange(STEPS)
    kept, doubts = cleaned(transitions(**spoilt).rows(order))
    expected = transitions(**log()).rows(order[~np.isin(order, lost)])
    assert all(map(torch.equal, kept[:4], expected[:4])) and f"{value:g} is a glitch" in doubts[0]


@pytest.mark.parametrize(("scale", "shift"), [(1e5, 0), (1e-5, 0), (1.8, 32), (1, 273.15)])
def test_the_same_glitches_are_found_in_any_unit(scale, shift):
    spoilt = log()
    spoilt["obs"][[40, 57], [0, 1]], spoilt["action"][200] = 0, 12
    kept, _ = cleaned(transitions(**{name: scale * column + shift for name, column in spoilt.items()}))
    assert kept.size == STEPS - 5 and kept.truncated.nonzero()[:, 0].tolist() == [38, 53, 195, STEPS - 6]


def test_the_episode_is_cut_and_the_place_is_named():
    spoilt = log()
    spoilt["obs"][40, 1] = 65535
    kept, doubts = cleaned(transitions(**spoilt))
    assert kept.truncated.nonzero()[:, 0].tolist() == [38, STEPS - 3]
    assert doubts == ["log: obs at step 40, column 1: 65535 is a glitch; steps left out for glitches: 2"]


def beside(*columns):
    return {"obs": np.column_stack([log()["obs"], *columns])}


NOISE = np.random.default_rng(1).normal(0, 0.01, STEPS + 1)
TRUE_EVENTS = {
    "an impact": beside(NOISE + 500 * (ROW == 90), np.where(ROW < 90, 3, -2) + NOISE[::-1]),
    "contacts": beside(NOISE + ROW * (ROW % 50 == 49)),
    "a switch that is seldom on": beside(ROW == 90),
    "a switch that is on once briefly and once for good": beside((ROW == 90) | (ROW > 200)),
    "a set point's step": beside(NOISE + 50 * (ROW > 290)),
    "an angle that wraps": beside(ROW / 20 % (2 * np.pi)),
    "an angle that wraps and comes back": beside((359 + NOISE + 1.1 * (ROW == 90)) % 360),
    "a sparse reward": {"reward": 1000.0 * (ROW == 90)},
    "a bonus beside a small cost": {"reward": 100 * (ROW == 90) - NOISE**2},
    "rewards that are not known": {"reward": ROW * 0.0},
    "a bang-bang command": {"action": 255.0 * (ROW == 90)},
    "a 16-bit command that is felt": {"action": 65535.0 * (ROW == 90)} | beside(NOISE + (ROW > 93)),
    "a kick that is felt": {"action": NOISE + (ROW == 90)} | beside(NOISE + (ROW > 93)),
}


@pytest.mark.parametrize("event", TRUE_EVENTS)
@pytest.mark.parametrize("scale", [1, 1e-6, 1e6])
def test_a_true_event_stays(event, scale):
    units = 1 if "angle" in event else scale  # a wrap is known in radians and in degrees
    rows = transitions(**{name: units * column for name, column in (log() | TRUE_EVENTS[event]).items()})
    if "not known" in event:
        rows = rows._replace(reward=rows.reward + torch.nan)
    kept, doubts = cleaned(rows)
    assert kept.size == STEPS and doubts == []


def test_a_real_robots_rough_readings_stay():
    for _, run in pd.read_csv(ROOT / "examples" / "husky.csv").groupby(["terrain", "run"]):
        obs, action = (run.filter(regex=names).to_numpy() for names in ("yaw|current", "wheel"))
        assert cleaned(transitions(obs, action, 0 * obs[:, 0]))[1] == []
