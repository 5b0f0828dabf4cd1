"""The scripts in examples/, and the docs page that they go with."""

import importlib
import re
import runpy
import sys

import numpy as np
import pytest
import torch
from doc_blocks import ROOT, run_page

from metamodel.envs.registry import FAMILIES

EXAMPLES = ROOT / "examples"
SCRIPTS = sorted(path.name for path in EXAMPLES.glob("*.py") if path.stem not in ("episodes", "my_objective", "tanks"))
PAGE = "docs/other-planners.md"


@pytest.fixture
def episodes(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    torch.manual_seed(0)
    return importlib.import_module("episodes")


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_example_beats_random_actions_and_standing_still(script, episodes, point_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, str(point_run)])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    printed = re.search("real return: (.*); with random actions: (.*)", capsys.readouterr().out)
    planned, random = map(float, printed.groups())
    assert planned > random + 5
    assert planned > episodes.play(episodes.real_task("point_goal"), lambda obs: np.zeros(2))["reward"].sum() + 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_simulator_as_a_model_predicts_every_shipped_family(family, episodes):
    if family == "reach":
        pytest.importorskip("metaworld")
    example = importlib.import_module("true_simulator")
    env, rows = episodes.real_task(family), []
    env.reset(seed=0)
    for _ in range(6):
        before, action = np.concatenate(example.state(env.unwrapped)), env.action_space.sample()
        reward = env.step(action)[1]
        rows.append((before, action, np.concatenate(example.state(env.unwrapped)), reward))
    # In reverse, so that a simulator that ignored the given state could not keep up by chance.
    before, action, after, reward = (torch.tensor(np.array(x)).float() for x in zip(*rows[::-1], strict=True))
    step = example.Simulator(family).step(before[None], action[None])
    # The point's motion is noisy; Meta-World also keeps a little state outside the simulator.
    tolerance = {"point_goal": 0.06, "reach": 0.02}.get(family, 1e-3)
    torch.testing.assert_close((step.next_obs[0], step.reward[0]), (after, reward), atol=tolerance, rtol=0)


def test_the_docs_page_runs(tmp_path):
    page = run_page(PAGE, tmp_path)
    assert page["action"].tolist() == pytest.approx([1], abs=0.2)


def test_the_docs_page_links_to_every_example():
    assert set(re.findall(r"\(\.\./examples/(\w+\.py)\)", (ROOT / PAGE).read_text())) == set(SCRIPTS)
