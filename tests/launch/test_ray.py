"""What is checked, and what is packed, before a Ray job starts."""

import importlib
import socket
import sys
from pathlib import Path

import pytest

from impala.errors import UsageError
from impala.launch.ray import shipping
from impala.launch.ray.shipping import files_to_ship, user_code

MISTAKES = [
    (["--ray", "127.0.0.1:{closed}"], "no Ray cluster answers at 127.0.0.1:"),
    (["--ray", "ray://127.0.0.1:10001"], "--ray auto"),
    (["--ray", ""], "127.0.0.1:6379"),
    (["--ray", "local", "--serial"], "--serial"),
    (["--ray", "local", "--actors", "5000"], "4096"),
    (["--actors", "300"], "with --ray"),
]


@pytest.mark.parametrize(("flags", "hint"), MISTAKES)
def test_a_mistake_is_refused_before_anything_is_made(cli, tmp_path, flags, hint):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        code, _, error = cli("train", *(flag.format(closed=port) for flag in flags))
    assert code == 2
    assert hint in error
    assert not list(tmp_path.iterdir())


def test_without_the_extra_the_install_line_is_given(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    code, _, error = cli("train", "--ray", "local")
    assert code == 2
    assert "pip install" in error
    assert "[ray]" in error


def test_imported_code_travels_and_tokens_runs_and_libraries_stay(tmp_path, monkeypatch):
    travels = {"lone.py", "lazy.py", "kit/part.py", "kit/levels/1.txt"}
    stays = {".hid.py", "unused/big.py", "kit/my.token", "kit/.env", "kit/runs/a/.lock", "kit/runs/a/config.toml"}
    for name in travels | stays:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "kit/loop").symlink_to(tmp_path / "kit")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("lone")
    importlib.import_module("kit.part")

    code = user_code()
    names = {path.name for path in code}
    assert {"impala", "lone.py", "kit"} <= names
    assert not {"torch", "numpy", "json", "os.py"} & names
    mine = [path for path in code if path.parent == tmp_path]
    assert set(files_to_ship(mine)) == {Path(name) for name in travels}

    monkeypatch.setattr(shipping, "MAX_FILES", 2)
    with pytest.raises(UsageError, match="install it on every node"):
        files_to_ship(mine)
