import inspect
import re
import textwrap
from pathlib import Path

import pytest

from docs import make_commands, make_settings
from impala.cli.parser import Parser
from impala.cli.run_options import add_run_options, read_request
from impala.config.defaults import flatten
from impala.learner import loop
from tests.config.resolving import resolved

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


def test_the_changelogs_flags_give_several_games_the_settings_of_the_previous_release():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    flags = re.findall(r"For the earlier (?:loss and network|sizes), add `(.+?)`", changelog)
    parser = Parser()
    add_run_options(parser)
    arguments = ["--env", "ALE/Boxing-v5,ALE/Breakout-v5", *" ".join(flags).split()]
    config = resolved(read_request(parser.parse_command(arguments, began=0)).settings)
    # From the config.toml of a run of that release. A run with other model settings could not start from its weights.
    earlier = {
        "model.width": 0,
        "model.center_features": True,
        "loss.lam": 0.95,
        "loss.rho_max": 1.0,
        "loss.c_max": 1.0,
        "loss.trust_region": 0.2,
        "loss.entropy_weight": 0.002,
        "loss.entropy_boost": 4.0,
        "optim.minibatch": 256,
        "optim.decay_frames": 1_000_000,
        "fleet.batch": 8,
    }
    settings = flatten(config.model_dump())
    assert {key: settings[key] for key in earlier} == earlier
