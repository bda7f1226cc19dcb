"""An env argument that is a secret is stored nowhere in a run folder."""

import shutil

import pytest

import impala
from impala.errors import UsageError
from tests.checkpoints.named_code import KEY
from tests.checkpoints.runs import BATCH, contents, rewrite_metadata, saved, train
from tests.fixtures.record import HERE

SERVICE = "tests.checkpoints.named_code:Service"


def files_with_the_key(run):
    return {path for path, content in contents(run).items() if KEY.encode() in content}


def test_a_secret_is_in_no_file_and_a_later_start_asks_for_it(tmp_path, caplog):
    train(tmp_path, env=SERVICE, env_args={"api_key": KEY}, frames=10 * BATCH)
    assert (tmp_path / "best.safetensors").exists()
    assert not files_with_the_key(tmp_path)

    before = contents(tmp_path)
    with pytest.raises(UsageError, match="--env-arg api_key="):
        train(tmp_path, frames=12 * BATCH)
    assert contents(tmp_path) == before

    assert train(tmp_path, env_args={"api_key": KEY}, frames=12 * BATCH)["frames"] >= 12 * BATCH
    assert "env_args" not in caplog.text
    assert not files_with_the_key(tmp_path)


def test_a_secret_that_was_typed_into_config_toml_is_used_and_not_kept(tmp_path):
    train(tmp_path, env=SERVICE, env_args={"api_key": KEY}, frames=1)
    file = tmp_path / "config.toml"
    file.write_text(file.read_text().replace("<secret>", KEY))
    assert train(tmp_path, frames=2 * BATCH)["updates"] > 1
    assert "api_key" in (tmp_path / "superseded/1-config.toml").read_text()
    assert not files_with_the_key(tmp_path)


def test_an_old_run_that_holds_a_secret_opens_and_no_new_file_has_it(tmp_path, caplog):
    def with_secret(text):
        text = text.replace("CartPole-v1", SERVICE)
        return text.replace("[env_args]", f'[env_args]\napi_key = "{KEY}"')

    run = shutil.copytree(HERE / "format-1-later/q", tmp_path / "run")
    (run / "config.toml").write_text(with_secret((run / "config.toml").read_text()))
    old_checkpoints = saved(run)
    for path in (*old_checkpoints, run / "best.safetensors"):
        rewrite_metadata(path, config=with_secret)

    impala.load_policy(run).make_env().close()
    assert train(run, frames=6000)["frames"] >= 6000

    assert files_with_the_key(run) == {path.relative_to(run) for path in old_checkpoints}
    assert "still hold it" in caplog.text
    assert KEY not in caplog.text
