import re
from pathlib import Path

import pytest

from docs import make_commands, make_settings

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize(("name", "maker"), [("settings", make_settings), ("commands", make_commands)])
def test_a_generated_page_is_current(name, maker):
    assert (ROOT / f"docs/{name}.md").read_text() == maker.page() + "\n", f"run docs/make_{name}.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    broken = [link for link in links if not (page.parent / link).exists()]
    assert broken == []


def test_every_file_that_the_architecture_page_names_exists():
    named = re.findall(r"`([\w/]+\.(?:py|toml))`", (ROOT / "docs/architecture.md").read_text())
    missing = [name for name in named if not (ROOT / "impala" / name).exists()]
    assert named
    assert missing == []
