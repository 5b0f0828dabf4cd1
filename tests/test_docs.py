"""The manual against the results and the tree."""

import re
import runpy
import subprocess
import sys

import gymnasium as gym
import pytest
from doc_blocks import FENCE, ROOT, read_blocks, run_page
from tiny import play, with_settings

import metamodel
from metamodel.envs import MotorFault
from metamodel.report.study_cells import STUDY_FILE, read_study_file
from metamodel.storage import read_json
from metamodel.study.grid import find_study, read_study

REFRESH = runpy.run_path(str(ROOT / "docs" / "refresh.py"))


def anchors(page):
    """Of its headings, as GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", REFRESH["PAGES"], ids=lambda page: page.name)
def test_tables_are_those_of_the_results_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert text == REFRESH["refreshed"](text), "run python docs/refresh.py"
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", FENCE.sub("", text)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_an_edited_table_counts_as_drift():
    text = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    assert REFRESH["refreshed"](text.replace("| hopper_param | iid |", "| hopper_param | edited |")) == text
    assert "| hopper_param | iid |" in text


def test_all_benchmarks_are_of_the_commit_that_their_page_names():
    (commit,) = {each["commit"] for each in read_json(ROOT / "results" / "benchmarks.json", "benchmarks").values()}
    assert f"commit {commit} " in (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", sorted(ROOT.glob(f"results/*/{STUDY_FILE}")), ids=lambda path: path.parent.name)
def test_results_are_of_cells_that_the_shipped_studies_ask_for(path):
    planned = read_study(find_study(path.parent.relative_to(ROOT / "results")), path.parent).cells
    assert read_study_file(path.parent)["results"].keys() <= {cell.name for cell in planned}


@pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")
def test_the_readmes_cheetah_learns_to_run_without_a_motor(tmp_path, capsys):
    start, end = map(int, re.search(r"from about (\d+) to (\d+) or more", (ROOT / "README.md").read_text()).groups())
    page = run_page("README.md", tmp_path)
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert page["agent"].dynamics.motor_map[5, 5] == pytest.approx(0, abs=0.2)
    assert first == pytest.approx(start, rel=0.15) and last >= end


@pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")
def test_the_shipped_hopper_recovers_from_a_reversed_knee_if_it_observes():
    env = MotorFault(gym.make("metamodel/hopper_param-v0", task_seed=0), {1: -1})
    agent, blind = (metamodel.load("hopper_param").agent() for _ in range(2))
    assert play(env, agent.act, observe=agent.observe)["reward"].sum() > 100 > 50 > play(env, blind.act)["reward"].sum()
    assert agent.dynamics.motor_map.diagonal().tolist() == pytest.approx([1, -1, 1], abs=0.25)


@pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")
def test_the_shipped_pendulum_swings_up_when_light_and_long():
    env, model = gym.make("metamodel/pendulum-v0", task=(0.5, 1.3)), metamodel.load("pendulum")
    agent = with_settings(model, dyna_updates=0).agent(planner="policy")
    assert play(env, agent.act, observe=agent.observe)["reward"][-20:].mean() > -0.2


def test_the_training_pages_heavy_hopper_is_unfamiliar_and_its_agent_is_saved(tmp_path):
    shorter = {'"runs/hopper_param"': '"hopper_param"', "range(3)": "range(1)", "agent.learn()": "agent.learn(2)"}
    with pytest.warns(metamodel.OutOfDepthWarning):
        run_page("docs/training.md", tmp_path, shorter)
    assert metamodel.load_agent(tmp_path / "heavy.safetensors").experience.size == 200


def test_the_package_stays_under_40_mb():
    folders = (ROOT / name for name in ("configs", "envs", "metamodel", "planners"))
    files = {path.resolve() for folder in folders for path in folder.rglob("*.*") if path.suffix != ".pyc"}
    assert 1e7 < sum(path.stat().st_size for path in files) < 4e7


def test_the_study_on_its_page_has_as_many_runs_as_it_says(tmp_path):
    (tmp_path / "focal.toml").write_text(read_blocks("docs/studies.md")[0].code)
    assert f"the {len(read_study(tmp_path / 'focal.toml').cells)} runs" in (ROOT / "docs" / "studies.md").read_text()


def test_the_benchmarks_start():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--only", "none"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.stderr.strip().endswith("no benchmark is named none")
