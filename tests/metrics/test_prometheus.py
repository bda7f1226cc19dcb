"""What /metrics holds."""

import socket
import sys
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from impala.launch.learner import train_with_actors
from impala.launch.session import Request
from impala.metrics.prometheus import RunCollector, serving
from impala.stats import ActorStatus, Progress, Status, TaskStatus
from impala.wire.address import Address
from tests.end_to_end.harness import free_port


def scrape(address):
    """Return each series' value, by its name and its labels' values."""
    with urllib.request.urlopen(f"http://{address}/metrics", timeout=10) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def fleet(size, **changes):
    actors = [ActorStatus(name=f"box-{n}", alive=True, state="acting", lag=n, score=1, restarts=2) for n in range(size)]
    return Status(time=1, state="running", frames=900, frames_per_second=5, lag=1, score=None, actors=actors, **changes)


def test_a_thousand_actors_are_all_counted_in_no_more_series_than_a_hundred_and_no_users_text_is_served():
    collector = RunCollector(Progress(frames=700))
    with serving(collector, Address("127.0.0.1", 0)) as address:
        assert scrape(address)["impala_frames_total",] == 700, "a resumed run does not count from zero"
        collector.note_row({"updates": 3, "episodes": 4, "entropy": 0.5, "info/private": 1, "task/score/private": 1})
        collector.note_status(fleet(100))
        hundred = scrape(address)
        tasks = {"private": TaskStatus(frames=1, score=1, human=None)}
        collector.note_status(fleet(1000, health="private", reason="private", advice="private", tasks=tasks))
        thousand = scrape(address)

    assert thousand.keys() == hundred.keys()
    assert len(thousand) < 400
    assert "private" not in str(thousand)
    assert thousand["impala_actors", "acting"] == 1000
    assert thousand["impala_fleet_restarts_total",] == 2000
    assert thousand["impala_fleet_highest_lag_batches",] == 999
    assert thousand["impala_actor_lag_batches", "box-7"] == 7
    assert thousand["impala_entropy",] == 0.5
    assert ("impala_score",) not in thousand, "no score is not a score of zero"


def test_a_run_serves_what_it_logs_and_frees_its_port(tmp_path):
    address = Address("127.0.0.1", free_port())
    seen = []
    settings = {"env": "CartPole-v1", "frames": 1}
    request = Request(settings, tmp_path / "run", "cpu", time.monotonic(), prometheus=address)
    train_with_actors(request._replace(callback=lambda row: seen.append((row, scrape(address)))), 1, serial=True)

    row, served = seen[-1]
    assert served["impala_frames_total",] == row["frames"] > 0
    for key in ("score", "loss", "policy_loss", "value_loss", "entropy", "kl", "explained_variance", "grad_norm", "lr"):
        assert served[f"impala_{key}",] == pytest.approx(row[key])
    socket.create_server(address).close()


def test_a_bad_address_or_a_missing_extra_is_refused_before_a_run_is_made(cli, tmp_path, monkeypatch):
    def refusal(address):
        code, _, err = cli("train", "--serial", "--env", "CartPole-v1", "--run", "run", "--prometheus", address)
        assert code == 2
        assert not list(tmp_path.iterdir())
        return err

    assert "write HOST:PORT" in refusal("9100")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal(f"127.0.0.1:{taken.getsockname()[1]}")
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert "[prometheus]" in refusal("127.0.0.1:0")
