"""`impala push` and hf://, through the real `huggingface_hub` and a stand-in for the Hub."""

import importlib
import io
import json
import os
import shutil
import sys
import threading
from pathlib import Path
from unittest import mock

import av
import pytest
import safetensors.torch
import yaml

import impala
from impala.checkpoints.format import checkpoint_bytes, load_checkpoint
from tests.builders import toy
from tests.games import game
from tests.policy.checkpoints import saved, trained, untrained
from tests.policy.hub import TOKEN, Hub, Repository

MODEL = "hf://team/agent"
QUIET = "tests.policy.envs:Quiet"


def forget_the_library():
    """It reads its variables when it is imported, so a copy that is imported already would call the real Hub."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "huggingface_hub"]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    forget_the_library()
    home = tmp_path_factory.mktemp("hub-home")
    with Hub() as server:
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        variables |= {"HF_ENDPOINT": server.url, "HF_HOME": str(home), "HF_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}
        variables |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with mock.patch.dict(os.environ, variables, clear=True):
            assert server.url == importlib.import_module("huggingface_hub.constants").ENDPOINT
            yield server, home
        server.shutdown()
    forget_the_library()


@pytest.fixture
def hub(stand_in):
    server, home = stand_in
    server.reset()
    shutil.rmtree(home / "hub", ignore_errors=True)
    return server


def publish(hub, checkpoint, private=False):
    """Put a file on the Hub, as anyone could without `impala push`."""
    hub.repositories["team/agent"] = Repository(private, {"model.safetensors": checkpoint_bytes(checkpoint)})


def test_a_pushed_policy_has_a_true_card_and_a_video_and_plays_exports_and_trains_on(cli, hub):
    trained("run", "CartPole-v1")
    code, out, err = cli("push", "run", "team/agent", "--episodes", 3)
    assert code == 0, err
    assert MODEL in out

    files = hub.repositories["team/agent"].files
    assert {name.partition(".")[0] for name in safetensors.torch.load(files["model.safetensors"])} == {"algorithm"}
    with av.open(io.BytesIO(files["replay.mp4"])) as video:
        assert video.streams.video[0].frames > 5
    scored = json.loads(cli("eval", MODEL, "--episodes", 3, "--json")[1])
    assert scored == json.loads(cli("eval", "run", "--episodes", 3, "--json")[1])
    _, header, text = files["README.md"].decode().split("---\n", 2)
    (result,) = yaml.safe_load(header)["model-index"][0]["results"]
    assert result["metrics"][0]["value"] == pytest.approx(scored["mean"], abs=1e-3)
    assert 'env = "CartPole-v1"' in text

    observation = [0.1, 0.2, 0.0, -0.3]
    assert impala.load_policy(MODEL).value(observation) == impala.load_policy("run").value(observation)
    assert cli("export", MODEL, "--onnx", "model.onnx")[0] == 0
    trained("next", "CartPole-v1", init_from=MODEL, seed=1, optim={"lr": 0})
    name = "algorithm.agent.policy.linear.weight"
    assert load_checkpoint(Path("next")).state.tensors[name].equal(load_checkpoint(Path("run")).state.tensors[name])

    code, _, err = cli("train", "--serial", "--run", "resumed", "--resume-from", MODEL)
    assert code == 2
    assert "--init-from" in err


def test_no_secret_and_no_local_path_is_uploaded(cli, hub, tmp_path):
    env = "tests.policy.envs:Filed"
    env_args = {"api_key": "sesame", "levels": {"files": [str(tmp_path / "levels")]}, "steps": 2}
    source = saved(untrained(env, env_args=env_args), tmp_path / "earlier")
    trained(tmp_path / "run", env, env_args=env_args, init_from=source, fleet={"batch": 1, "unroll": 8})
    assert cli("push", tmp_path / "run", MODEL, "--trust", "--env-arg", "api_key=sesame")[0] == 0

    files = hub.repositories["team/agent"].files
    uploaded = hub.received + b"".join(files.values())
    for private in ("sesame", str(tmp_path), tmp_path.name, sys.prefix, TOKEN):
        assert private.encode() not in uploaded
    assert b"Give your own for `api_key`, `levels`" in files["README.md"]
    assert cli("eval", MODEL)[0] == 2
    assert cli("eval", MODEL, "--env-arg", "api_key=sesame", "--env-arg", "levels=mine")[1].startswith("score 2 ")


def test_a_game_is_published_without_its_opponents_path_and_can_be_an_opponent_itself(cli, hub, tmp_path):
    rival = saved(untrained(game("Nim")), tmp_path / "rival")
    assert cli("push", saved(untrained(game("Nim"), opponent=rival)), MODEL, "--trust")[0] == 0
    files = hub.repositories["team/agent"].files
    assert str(tmp_path).encode() not in b"".join(files.values())
    wins = json.loads(cli("eval", MODEL, "--trust", "--json", "--episodes", 10)[1])["wins"]
    assert f"Against random play, they won {wins}," in files["README.md"].decode()
    assert cli("eval", rival, "--against", MODEL, "--trust", "--episodes", 2)[0] == 0


def test_a_new_push_replaces_the_policy_and_leaves_no_video_of_the_old_one(cli, hub):
    assert cli("push", saved(untrained("tests.policy.envs:Painted")), "team/agent", "--private")[0] == 0
    assert cli("eval", MODEL)[1].startswith("score 3 ")
    assert cli("push", saved(untrained(QUIET, env_args={"steps": 5})), "team/agent")[0] == 0
    assert cli("eval", MODEL)[1].startswith("score 5 ")
    assert hub.repositories["team/agent"].files.keys() == {"model.safetensors", "README.md"}
    assert hub.repositories["team/agent"].private


def test_a_private_push_does_not_go_to_a_public_model(cli, hub):
    hub.repositories["team/agent"] = Repository(private=False)
    code, _, err = cli("push", saved(untrained(QUIET)), "team/agent", "--private")
    assert (code, hub.repositories["team/agent"].files) == (2, {})
    assert "is public" in err


def test_code_that_a_model_names_needs_trust(cli, hub):
    publish(hub, untrained("CartPole-v1", model={"torso": toy("twice_torso")}))
    for command in (["eval", MODEL], ["export", MODEL, "--onnx", "model.onnx"]):
        code, _, err = cli(*command)
        assert code == 2
        assert "twice_torso(" in err
    with pytest.raises(ValueError, match="trust=True"):
        impala.load_policy(MODEL)
    assert cli("eval", MODEL, "--trust", "--episodes", 1)[0] == 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hf://team/missing", "no such model"),
        ("hf://team/empty", "it has no model.safetensors"),
        ("hf://team/agent@v9", "no such revision"),
        ("hf://team", "write hf://USER/NAME"),
        ("hf://team/../agent", "write hf://USER/NAME"),
    ],
)
def test_a_model_that_is_not_there_is_refused(cli, hub, name, cause):
    hub.repositories = {"team/agent": Repository(), "team/empty": Repository()}
    code, _, err = cli("eval", name)
    assert code == 2
    assert cause in err


def test_a_model_has_no_best_checkpoint(cli, hub):
    code, _, err = cli("eval", MODEL, "--best")
    assert code == 2
    assert "a model on the Hub is not a run folder" in err


@pytest.mark.parametrize("token", ["hf_a_wrong_token", "“hf_a_wrong_token”", ""])
def test_a_wrong_or_missing_token_neither_uploads_nor_downloads_a_private_model(cli, hub, monkeypatch, token):
    publish(hub, untrained(QUIET), private=True)
    monkeypatch.setenv("HF_TOKEN", token)
    for command in (["eval", MODEL], ["push", saved(untrained(QUIET)), "team/other"]):
        code, _, err = cli(*command)
        assert code == 2
        assert "HF_TOKEN" in err
        assert "hf_a_wrong_token" not in err
    assert list(hub.repositories) == ["team/agent"]


@pytest.mark.parametrize(
    ("fault", "code", "cause"),
    [(lambda content: b"", 1, "try again"), (lambda content: content[:-4] + b"oops", 2, "is damaged")],
    ids=["cut off", "garbled"],
)
def test_a_broken_download_is_never_played_and_does_not_spoil_the_next(cli, hub, monkeypatch, fault, code, cause):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The library waits between its own tries.
    publish(hub, untrained(QUIET))
    hub.fault = fault
    failure = cli("eval", MODEL)
    assert failure[:2] == (code, "")
    assert cause in failure[2]
    hub.fault = None
    assert cli("eval", MODEL)[1].startswith("score 3 ")


def test_without_the_library_it_names_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "[hub]" in cli("eval", MODEL)[2]
