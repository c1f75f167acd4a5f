"""Every snippet in the README and the docs runs, and every link and public name is in place."""

import re
import shutil
import subprocess

import pytest

from support.interface import public_objects
from support.pages import ROOT, run_snippets, snippets
from support.running import DATA

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The tutorial needs a download, so `make test-peers` runs it.
RUNNABLE = [page for page in PAGES if snippets(page) and page.name != "tutorial.md"]
TEXT = " ".join(page.read_text() for page in PAGES)


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    shutil.copy(DATA / "models/pinn_mlp/model.onnx", tmp_path)
    shutil.copy(DATA / "models/skl_logreg/model.onnx", tmp_path / "classifier.onnx")
    monkeypatch.chdir(tmp_path)
    run_snippets(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    listed = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    assert [page.name for page in PAGES if page.name not in listed] == ["README.md"]


def test_every_public_name_is_documented():
    words = set(re.findall(r"\w+", TEXT))
    assert {name.rpartition(".")[2] for name in public_objects()} - words == set()


def test_every_make_target_that_is_named_exists():
    named = set(re.findall(r"\bmake (?:test[\w-]*|demo|docs|lint|sweep|bench|operators)", TEXT))
    assert len(named) > 10
    for command in named:
        subprocess.run([*command.split(), "--dry-run"], cwd=ROOT, check=True, capture_output=True)
