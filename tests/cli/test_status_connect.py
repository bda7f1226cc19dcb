"""`impala status --connect`, with a learner's feed on a real socket."""

import contextlib
import json
import time
import types

import pytest

from impala.build.factories import make_fleet_feed, make_server
from impala.fleet import gateway
from impala.learner.timing import StageTimer
from impala.stats import ActorStatus, Status
from impala.system import timeouts
from impala.wire import status as asking
from impala.wire.address import Address
from impala.wire.messages import MAX_ACTORS, PROTOCOL, StatusRequest
from tests.builders import Rig
from tests.end_to_end.harness import TOKEN, free_port


def running(**changes):
    status = Status(time=time.time(), state="running", frames=50_000, frames_per_second=1234, lag=1.5, score=7.5)
    return status.model_copy(update=changes)


@pytest.fixture
def learner(cli, tmp_path):
    """A feed that is serving, and a function that asks it for its status."""
    rig = Rig("CartPole-v1")
    (tmp_path / "token").write_text(TOKEN)
    with contextlib.closing(make_server(Address("127.0.0.1", 0), TOKEN, rig.config, rig.agent)) as server:
        feed = make_fleet_feed(server, rig.config, rig.agent, rig.device, StageTimer(), first_version=0)
        feed.publish(rig.learner.weights())
        yield feed, lambda *flags: cli("status", "--connect", server.address, *flags)
        feed.close(run_is_over=False)


def test_the_largest_fleet_is_shown_and_asking_is_neither_an_actor_nor_a_refusal(learner):
    feed, ask = learner
    status = running(actors=[ActorStatus(name=f"box-{n}", alive=True, state="acting") for n in range(MAX_ACTORS)])
    feed.offer_status(status)
    assert json.loads(ask("--token-file", "token", "--json")[1]) == status.model_dump()
    assert ask("--token-file", "token")[1].startswith("running: 50k frames, 1,234 frames/s, score 7.5\n")
    assert (feed.status().actors, feed.status().refused) == ([], {})


def test_only_the_learners_own_clock_says_whether_it_has_stopped_reporting(learner, monkeypatch):
    feed, ask = learner
    monkeypatch.setenv("IMPALA_TOKEN", TOKEN)
    feed.offer_status(running(time=time.time() - 3600))
    assert ask()[1].startswith("not responding")
    monkeypatch.setattr(gateway, "time", types.SimpleNamespace(time=lambda: time.time() - 3600))
    assert ask()[1].startswith("running")


@pytest.mark.parametrize(("flags", "cause"), [([], "refused this token"), (["--insecure"], "needs its token")])
def test_without_the_token_there_is_no_status(learner, monkeypatch, flags, cause):
    feed, ask = learner
    feed.offer_status(running())
    monkeypatch.setenv("IMPALA_TOKEN", "the-token-of-another-run")
    code, out, err = ask(*flags)
    assert (code, out) == (2, "")
    assert cause in err


def test_another_version_is_refused(learner, monkeypatch):
    _, ask = learner
    monkeypatch.setattr(asking, "StatusRequest", lambda: StatusRequest(protocol=PROTOCOL + 1))
    code, _, err = ask("--token-file", "token")
    assert code == 2
    assert "the same version" in err


def test_a_learner_that_is_absent_or_never_reports_is_a_failure(cli, learner, monkeypatch):
    _, ask = learner
    code, _, err = cli("status", "--connect", f"127.0.0.1:{free_port()}", "--insecure")
    assert code == 1
    assert "nothing listens there" in err

    monkeypatch.setattr(timeouts, "STALE_AFTER", 0.3)
    assert ask("--token-file", "token")[:2] == (1, "")


def test_it_takes_a_folder_or_an_address_and_creates_no_token(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert "name a run folder" in cli("status")[2]
    assert "not allowed with" in cli("status", "run", "--connect", "127.0.0.1:1")[2]
    assert "give --token-file" in cli("status", "--connect", f"127.0.0.1:{free_port()}")[2]
    assert not list(tmp_path.iterdir())
