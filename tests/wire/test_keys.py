import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from impala.errors import UsageError
from impala.system.processes import TOKEN_VARIABLE
from impala.wire.keys import derive_keys, find_token, read_or_create_token, read_token


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config/impala/token"


def test_a_token_is_created_once_and_for_its_owner_alone(tmp_path):
    path = tmp_path / "new folder" / "token"
    token = read_or_create_token(path)
    assert len(token) == 64
    assert read_or_create_token(path) == token
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_all_who_create_the_file_at_once_get_the_same_token(tmp_path, monkeypatch):
    all_found_it_missing = threading.Barrier(8)
    drafts = iter(range(8))

    def new_token():
        all_found_it_missing.wait(timeout=30)
        return f"{next(drafts):032}"

    monkeypatch.setattr("impala.wire.keys.new_token", new_token)
    with ThreadPoolExecutor(8) as threads:
        tokens = set(threads.map(read_or_create_token, [tmp_path / "token"] * 8))
    assert tokens == {read_token(tmp_path / "token")}


def test_each_role_and_each_token_has_keys_of_its_own():
    keys = {derive_keys("a" * 16, "actor"), derive_keys("a" * 16, "learner"), derive_keys("b" * 16, "actor")}
    assert len(keys) == 3


def test_with_no_flag_the_token_is_the_users_own(own_file):
    token = find_token(None, insecure=False)
    assert token == (own_file.read_text().strip(), own_file)


def test_a_flag_comes_before_the_variable_and_the_variable_before_the_users_file(own_file, tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "from-the-variable")
    given = tmp_path / "given"
    given.write_text("from-the-file-given")
    assert find_token(None, insecure=True).value is None
    assert find_token(given, insecure=False).value == "from-the-file-given"
    assert find_token(None, insecure=False).value == "from-the-variable"
    assert not own_file.exists()


def test_a_token_file_that_cannot_be_created_is_refused_with_other_ways(own_file, tmp_path):
    (tmp_path / "config").write_text("a file where the folder should be")
    with pytest.raises(UsageError, match=f"cannot create the token file .* --token-file, or set {TOKEN_VARIABLE}"):
        find_token(None, insecure=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}", "{}\r\n", '"{}" \r\n\r\n'])
def test_a_token_saved_on_windows_is_the_same_token(tmp_path, encoding, form):
    (tmp_path / "token").write_bytes(form.format("ab12" * 8).encode(encoding))
    assert read_token(tmp_path / "token") == "ab12" * 8


@pytest.mark.parametrize("text", ["", "short", "a" * 20 + "\n" + "b" * 20])
def test_a_weak_token_is_refused_without_being_shown(tmp_path, text):
    (tmp_path / "token").write_text(text)
    with pytest.raises(UsageError, match=r"should be one word of at least 16 characters$"):
        read_token(tmp_path / "token")
