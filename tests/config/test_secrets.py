import traceback

import gymnasium
import pytest

import impala
from impala.config.env_args import env_arguments
from impala.config.layers import from_toml, read_layer, to_toml
from impala.config.secrets import redacted, secret_args, with_secrets
from impala.errors import UsageError

SECRET = "s3cr3t-Value/42"
LOCKED = f"{__name__}:locked_env"
SMALL = ["--serial", "--run", "run", "--fleet.unroll", 4]


def locked_env(api_key, fail_in=None):
    """CartPole, for whoever has the key. Its errors quote the key, as those of an HTTP client do."""

    def fail(*_, **__):
        raise ConnectionError(f"the service refused {api_key!r}")

    if api_key != SECRET or fail_in == "build":
        fail()
    env = gymnasium.make("CartPole-v1")
    if fail_in is not None:
        setattr(env, fail_in, fail)
    return env


def files_with_the_secret(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({"apiKey": SECRET, "num_keys": 3}, {"apiKey": "<secret>", "num_keys": 3}),
        ({"db": {"host": "a", "PASSWD": 1234}}, {"db": {"host": "a", "PASSWD": "<secret>"}}),
        ({"hosts": [{"name": "a", "token": SECRET}]}, {"hosts": [{"name": "a", "token": "<secret>"}]}),
        ({"auth": ["me", SECRET]}, {"auth": ["<secret>", "<secret>"]}),
        ({"credentials": {"id": SECRET}}, {"credentials": {"id": "<secret>"}}),
        ({"url": "postgres://me:hunter2@db/x"}, {"url": "<secret>"}),
        ({"url": f"https://host/x?level=2&api_key={SECRET}"}, {"url": "<secret>"}),
        ({"dsn": f"host=a;Password={SECRET}"}, {"dsn": "<secret>"}),
        ({"flags": ["--fast", f"--token={SECRET}"]}, {"flags": ["--fast", "<secret>"]}),
        ({"header": f"Authorization: Bearer {SECRET}"}, {"header": "<secret>"}),
        ({"options": f'{{"apiKey":"{SECRET}"}}'}, {"options": "<secret>"}),
        ({"url": "http://auth:80/?obs_key=a&key_row=3"}, {"url": "http://auth:80/?obs_key=a&key_row=3"}),
        ({"task": "keys:Door", "mission": "get the key"}, {"task": "keys:Door", "mission": "get the key"}),
        ({"url": "http://db:80/x", "token": ""}, {"url": "http://db:80/x", "token": ""}),
    ],
)
def test_a_config_splits_into_what_is_stored_and_its_secrets(given, stored):
    config = impala.Config(env_args=given)
    read_back = from_toml(to_toml(config))
    assert read_back.env_args == stored
    assert SECRET not in f"{config} {config!r}"
    assert env_arguments(with_secrets(read_back, secret_args(config))) == given


def test_a_variable_is_read_where_the_run_starts_and_only_its_name_is_stored(monkeypatch):
    given = {"size": "from-env:SIZE", "db": {"password": "from-env:PIN"}, "x": 1}
    config = impala.Config(env_args=given)
    with monkeypatch.context() as learner:
        learner.setenv("SIZE", "8")
        learner.setenv("PIN", "1e5")
        secrets = secret_args(config)

    elsewhere = with_secrets(redacted(config), secrets)
    assert env_arguments(elsewhere) == {"size": 8, "db": {"password": "1e5"}, "x": 1}
    assert from_toml(to_toml(elsewhere)).env_args == given
    with pytest.raises(UsageError, match="'SIZE', which is not set"):
        env_arguments(config)


def test_a_secret_is_stored_nowhere_and_a_later_start_asks_for_it(cli, tmp_path, caplog):
    key = ["--env-arg", f"api_key={SECRET}"]
    results = [cli("train", *SMALL, "--env", LOCKED, "--frames", 1, *key)]
    for command in (["train", *SMALL, "--frames", 100], ["eval", "run", "--episodes", 1]):
        code, _, err = cli(*command, "--trust")
        assert code == 2
        assert "give it again with --env-arg api_key=" in err
        results.append(cli(*command, "--trust", *key))

    assert [code for code, _, _ in results] == [0, 0, 0]
    assert "env_args" not in caplog.text  # Giving it again is not a change of settings.
    assert SECRET not in f"{results} {caplog.text}"
    assert files_with_the_secret(tmp_path) == []


def test_a_run_reads_its_variable_again_at_each_start(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", SECRET)
    rows = []
    config = impala.Config(env=LOCKED, env_args={"api_key": "from-env:SERVICE_KEY"}, frames=1, fleet={"unroll": 4})
    impala.train(config, "run", serial=True, callback=rows.append)
    assert read_layer(tmp_path / "run/config.toml")["env_args"] == {"api_key": "from-env:SERVICE_KEY"}
    assert cli("train", *SMALL, "--frames", 100, "--trust")[0] == 0
    assert SECRET not in str(rows)
    assert files_with_the_secret(tmp_path) == []


@pytest.mark.parametrize(
    "flags",
    [
        ["--env", "CartPole-v1", "--env-arg", f"api_key={SECRET}"],  # Gymnasium's error lists every argument.
        ["--env", "Pong", "--env-arg", f"api_key={SECRET}"],
        ["--env", LOCKED, "--env-arg", f"api_key={SECRET}", "--env-arg", "fail_in=build"],
        ["--env", LOCKED, "--env-arg", f"api_key={SECRET}", "--env-arg", "fail_in=reset"],
        ["--env", LOCKED, "--env-arg", f"api_key={SECRET}", "--env-arg", "fail_in=step"],
        ["--env-arg", "api_key", SECRET],
        ["--env-arg", f"api_key:{SECRET}"],
        ["--env-args", f"api_key={SECRET}"],
        [f"api_key={SECRET}"],
    ],
)
def test_no_error_shows_a_secret(cli, tmp_path, caplog, flags):
    code, out, err = cli("train", *SMALL, "--frames", 1, *flags)
    assert code != 0
    assert SECRET not in out + err + caplog.text
    assert files_with_the_secret(tmp_path) == []


@pytest.mark.parametrize("env_args", [{"api_key": SECRET}, {"api_key": SECRET, "x": object()}])
def test_no_traceback_in_python_shows_a_secret(tmp_path, env_args):
    with pytest.raises(ValueError) as raised:
        impala.train(impala.Config(env="CartPole-v1", env_args=env_args), tmp_path / "run", serial=True)
    assert SECRET not in "".join(traceback.format_exception(raised.value))
