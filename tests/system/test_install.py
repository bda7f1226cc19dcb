import json
import re
import shlex
import sys
from importlib import metadata
from pathlib import Path

import pytest

from impala.errors import UsageError
from impala.system.install import install_command
from impala.system.plugins import require

ROOT = Path(__file__).parents[2]
GIT = {"url": "https://example.org/rl.git", "vcs_info": {"vcs": "git", "commit_id": "abc123"}}


@pytest.fixture
def installed_from(tmp_path, monkeypatch):
    def arrange(origin):
        if origin is not None:
            (tmp_path / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.setattr(metadata, "distribution", lambda name: metadata.PathDistribution(tmp_path))

    return arrange


def pip_arguments(command):
    words = shlex.split(command)
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    return words[4:]


@pytest.mark.parametrize(("dir_info", "flags"), [({}, []), ({"editable": True}, ["--editable"])])
def test_an_extra_is_installed_from_the_same_checkout(installed_from, tmp_path, dir_info, flags):
    checkout = tmp_path / "Zoë's code"
    checkout.mkdir()
    installed_from({"url": checkout.as_uri(), "dir_info": dir_info})
    assert pip_arguments(install_command("video")) == [*flags, f"{checkout}[video]"]


@pytest.mark.parametrize(
    ("origin", "address"),
    [
        (GIT, "git+https://example.org/rl.git@abc123"),
        (GIT | {"subdirectory": "rl"}, "git+https://example.org/rl.git@abc123#subdirectory=rl"),
        ({"url": "https://example.org/rl.zip", "archive_info": {}}, "https://example.org/rl.zip"),
    ],
)
def test_an_extra_is_installed_from_the_same_url(installed_from, origin, address):
    installed_from(origin)
    assert pip_arguments(install_command("video")) == [f"impala-rl[video] @ {address}"]


@pytest.mark.parametrize("origin", [None, {"url": "file:///a/checkout/that/is/gone", "dir_info": {}}])
def test_without_a_known_source_the_user_is_sent_to_a_checkout(installed_from, origin):
    installed_from(origin)
    with pytest.raises(UsageError, match=r"needs no_such_module; run .* pip install '\.\[video\]' in a checkout"):
        require("video", "no_such_module")


def test_no_message_or_page_asks_an_index_for_this_package():
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("impala/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    by_name = re.compile(r"""pip install (-\S+ )*['"]?impala-rl(?!(\[[^]]*\])? ?@)""")
    assert [file.name for file in files if by_name.search(file.read_text())] == []
