"""The manual against the results and the tree."""

import re
import runpy

import pytest
from doc_blocks import ROOT, read_blocks, run_page

from metamodel.report.study_cells import STUDY_FILE
from metamodel.storage import read_json
from metamodel.study.grid import find_study, read_study

REFRESH = runpy.run_path(str(ROOT / "docs" / "refresh.py"))


@pytest.mark.parametrize("page", REFRESH["PAGES"], ids=lambda page: page.name)
def test_tables_are_those_of_the_results_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert text == REFRESH["refreshed"](text), "run python docs/refresh.py"
    for link in re.findall(r"\]\((?!https:|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_an_edited_table_counts_as_drift():
    text = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    assert REFRESH["refreshed"](text.replace("| hopper_param | default |", "| hopper_param | edited |")) == text
    assert "| hopper_param | default |" in text


@pytest.mark.parametrize("path", sorted(ROOT.glob(f"results/*/{STUDY_FILE}")), ids=lambda path: path.parent.name)
def test_results_were_made_with_the_shipped_settings(path):
    """A run's name is a hash of its whole config."""
    planned = read_study(find_study(path.parent.relative_to(ROOT / "results"))).cells
    assert read_json(path)["results"].keys() <= {cell.name for cell in planned}


@pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")
def test_the_readmes_python_hops_with_the_shipped_model(tmp_path):
    page = run_page("README.md", tmp_path)
    assert page["dynamics"].motor_map.diagonal().tolist() == pytest.approx([1, -1, 1], abs=0.25)
    assert page["earned"] > 100 > 50 > page["blind"]
    assert (ROOT / "configs" / "pretrained" / "hopper_param.safetensors").stat().st_size <= 3e6


def test_the_study_on_its_page_has_as_many_runs_as_it_says(tmp_path):
    (tmp_path / "focal.toml").write_text(read_blocks("docs/studies.md")[0].code)
    assert f"the {len(read_study(tmp_path / 'focal.toml').cells)} runs" in (ROOT / "docs" / "studies.md").read_text()
