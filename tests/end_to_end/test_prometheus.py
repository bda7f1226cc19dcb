"""An operator's view of a real job: `impala status --connect`, and a real Prometheus."""

import json
import shutil
import subprocess
import urllib.request

import pytest

from tests.end_to_end.harness import LIGHT, ROOT, TOKEN, free_port, need, until


def query(server, expression):
    """Return the values that Prometheus has for an expression. There are none until it is up and has scraped."""
    try:
        with urllib.request.urlopen(f"http://{server}/api/v1/query?query={expression}", timeout=10) as reply:
            return [float(series["value"][1]) for series in json.load(reply)["data"]["result"]]
    except OSError:
        return []


@pytest.mark.extended
def test_prometheus_scrapes_a_job_whose_status_a_holder_of_the_token_sees(learner, actor, address, cli, tmp_path):
    need(shutil.which("prometheus"), "Prometheus")
    target = f"127.0.0.1:{free_port()}"
    server = f"127.0.0.1:{free_port()}"
    config = (ROOT / "docker/prometheus.yaml").read_text().replace("learner:9464", target).replace(": 5s", ": 1s")
    (tmp_path / "prometheus.yml").write_text(config)
    (tmp_path / "token").write_text(TOKEN)

    with subprocess.Popen(["prometheus", f"--web.listen-address={server}"], cwd=tmp_path) as prometheus:
        try:
            learner(*LIGHT, "--prometheus", target)
            actor("box")
            until(lambda: query(server, "impala_actor_frames_per_second{actor='box'}>0"))
            (frames,) = query(server, "impala_frames_total")
            assert query(server, "sum(impala_actors)") == [1]
        finally:
            prometheus.kill()

    status = json.loads(cli("status", "--connect", address, "--token-file", "token", "--json")[1])
    assert status["frames"] >= frames > 0
    assert [one["name"] for one in status["actors"]] == ["box"]
