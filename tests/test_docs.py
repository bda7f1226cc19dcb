import re

import pytest

from docs import make_commands, make_settings
from tests.end_to_end.harness import ROOT


@pytest.mark.parametrize(("name", "maker"), [("settings", make_settings), ("commands", make_commands)])
def test_a_generated_page_is_current(name, maker):
    assert (ROOT / f"docs/{name}.md").read_text() == maker.page() + "\n", f"run docs/make_{name}.py"


@pytest.mark.parametrize("file", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda file: file.name)
def test_every_link_leads_somewhere(file):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", file.read_text())
    assert [link for link in links if not (file.parent / link).exists()] == []


def test_no_two_classes_share_a_name():
    source = "".join(file.read_text() for file in ROOT.glob("impala/**/*.py"))
    names = re.findall(r"^class (\w+)", source, re.MULTILINE)
    assert len(names) > 100 and [name for name in names if names.count(name) > 1] == []


def test_every_file_that_the_architecture_page_names_exists():
    named = re.findall(r"`([\w/]+\.(?:py|toml))`", (ROOT / "docs/architecture.md").read_text())
    assert named and [name for name in named if not (ROOT / "impala" / name).exists()] == []
