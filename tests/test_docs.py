import inspect
import re
import textwrap
from pathlib import Path

import pytest

from docs import make_commands, make_settings
from impala.learner import loop

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "impala"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
ARCHITECTURE = ROOT / "docs/architecture.md"


def anchors_of(page):
    """Return the anchors that GitHub gives to a page's headings."""
    anchors = set()
    for heading in re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE):
        words = re.sub(r"[^\w -]", "", heading.lower())
        anchors.add(words.replace(" ", "-"))
    return anchors


@pytest.mark.parametrize(("name", "maker"), [("settings", make_settings), ("commands", make_commands)])
def test_a_generated_page_is_current(name, maker):
    assert (ROOT / f"docs/{name}.md").read_text() == maker.page() + "\n", f"run docs/make_{name}.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_path_in_the_repository_that_a_page_names_exists(page):
    named = re.findall(r"[` ]((?:benchmarks|docs|impala|tests)/[\w/]+\.(?:py|toml))\b", page.read_text())
    missing = [name for name in named if not (ROOT / name).exists()]
    assert missing == []


def test_every_file_that_the_architecture_page_names_exists():
    named = re.findall(r"`([\w/]+\.(?:py|toml))`", ARCHITECTURE.read_text())
    missing = [name for name in named if not (PACKAGE / name).exists()]
    assert named
    assert missing == []


def test_the_architecture_page_lists_every_folder_of_the_package():
    listed = re.findall(r"^\| `(\w+)/` \|", ARCHITECTURE.read_text(), re.MULTILINE)
    folders = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    assert sorted(listed) == sorted(folders)


def test_the_architecture_page_shows_the_real_learner_loop():
    (shown,) = re.findall(r"```python\n(.*?)```", ARCHITECTURE.read_text(), re.DOTALL)
    assert textwrap.indent(shown, "    ") in inspect.getsource(loop.learn)
