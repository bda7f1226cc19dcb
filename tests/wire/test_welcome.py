"""What actors are told of a run's settings."""

import tomllib

import pytest

from impala.actor.factory import make_actor
from impala.config.schema import Config
from impala.errors import UsageError
from impala.wire.messages import Welcome, encode
from impala.wire.welcome import check_needs_no_encryption, config_for_actors, config_from_welcome, secrets_for_actors
from tests.builders import Rig, played

SECRET = "hunter2-hunter2"


def welcome_for(config, is_encrypted=True):
    return Welcome(
        learner="l",
        names=["a"],
        seed=0,
        timeout=1.0,
        restart_timeout=1.0,
        config=config_for_actors(config),
        spec="",
        secrets=secrets_for_actors(config, is_encrypted),
    )


def test_actors_are_not_told_what_only_the_learner_reads():
    config = Config(init_from="/home/me/run", stop_at_score=3, loss={"entropy_cost": 0.1}, optim={"lr": 0.5})
    sent = tomllib.loads(config_for_actors(config))
    env_settings = {"env", "env_args", "env_wrapper", "atari", "log_info", "opponent"}
    assert set(sent) == env_settings | {"algo", "model", "fleet", "optim"}
    assert set(sent["fleet"]) == {"unroll", "envs", "weights"}
    assert set(sent["optim"]) == {"lstm_segment"}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"model": {"core": "lstm", "core_size": 8}, "optim": {"lstm_segment": 4}, "log_info": ["x"]}),
        ("FrozenLake-v1", {"algo": "nstep-q", "env_args": {"map_name": "8x8"}}),
        ("Pendulum-v1", {"env_wrapper": ["gymnasium.wrappers:TimeAwareObservation"]}),
        ("Breakout", {"atari": {"screen_size": 36, "sticky": 0.5, "full_action_space": True}}),
    ],
)
def test_an_actor_plays_with_what_it_is_told_as_it_would_with_all_the_settings(env, settings):
    rig = Rig(env, fleet={"unroll": 12, "envs": 1, "weights": "bf16"}, **settings)
    told = make_actor(config_from_welcome(welcome_for(rig.config)), rig.spec, seed=1)
    told.load_weights(rig.parts.weights_codec.encode(rig.learner.weights().tensors))
    assert told.codec.signature == rig.codec.signature
    assert told.codec.encode(played(told.actor)) == rig.codec.encode(played(rig.actor))


def test_secrets_reach_actors_over_an_encrypted_link_and_stay_out_of_the_settings():
    env_args = {"api_key": SECRET, "server": {"port": 5, "password": SECRET}, "size": 3}
    welcome = welcome_for(Config(env_args=env_args))
    assert SECRET not in welcome.config
    assert config_from_welcome(welcome).env_args == env_args


def test_a_link_with_no_encryption_carries_no_secret(monkeypatch):
    monkeypatch.setenv("SIMULATOR_LOGIN", SECRET)
    welcome = welcome_for(Config(env_args={"api_key": SECRET, "login": "from-env:SIMULATOR_LOGIN"}), is_encrypted=False)
    assert SECRET.encode() not in encode(welcome)
    assert config_from_welcome(welcome).env_args["login"] == "from-env:SIMULATOR_LOGIN"


@pytest.mark.parametrize(
    "env_args", [{"api_key": SECRET}, {"server": {"password": SECRET}}, {"url": f"https://me:{SECRET}@localhost/"}]
)
def test_a_secret_is_refused_where_there_is_no_encryption(env_args):
    [name] = env_args
    with pytest.raises(UsageError, match=f"{name}.*--insecure") as caught:
        check_needs_no_encryption(Config(env_args={"size": 3, "token": "from-env:NAME", **env_args}))
    assert SECRET not in str(caught.value)
