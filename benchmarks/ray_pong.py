"""Trains Pong on a Ray cluster of three nodes on this machine, and kills one of them a minute in.

    python benchmarks/ray_pong.py --stop-at-score 18

Flags that it does not know go to `impala train`. It also looks for the run's token in Ray's logs and dashboard.
"""

import contextlib
import sys
import time
from pathlib import Path

import psutil
from lib.common import actors_at_play, make_parser, read_json
from lib.ray_nodes import HEAD, Nodes

from impala.system.processes import TOKEN_VARIABLE

ACTOR_MODULE = "impala.actor.worker"
ACTORS = 3
NOTICING_SECONDS = 15  # An actor that has died still shows as playing for ten seconds.

# Runs in the cluster's network namespace, and prints the dashboard's pages on one line.
READ_DASHBOARD = """import os
from urllib.request import Request, urlopen

kinds = ["tasks", "workers", "runtime_envs", "placement_groups"]
pages = ["api/jobs/", "nodes?view=summary", *(f"api/v0/{kind}?detail=1" for kind in kinds)]
headers = {"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]}
print(b"".join(urlopen(Request("http://127.0.0.1:8265/" + page, None, headers)).read() for page in pages))
"""


def wait_for_actors(cluster: Nodes, command: psutil.Popen, run: Path) -> str:
    """Wait until all the actors play, and say where they are."""
    began = time.monotonic()
    while command.poll() is None:
        time.sleep(0.5)
        counts = [len(cluster.processes(node, ACTOR_MODULE)) for node in cluster.nodes]
        waited = time.monotonic() - began
        if actors_at_play(run) == sum(counts) == ACTORS and waited > NOTICING_SECONDS:
            return f"after {waited:.0f} s, the nodes have {counts} actors at play"
    sys.exit(f"the command ended; see {run.with_name('log')}")


def left_nothing_behind(cluster: Nodes, token: str, dashboard: str) -> bool:
    files = [path for path in cluster.folder.rglob("*") if path.is_file()]
    leaks = sum(token.encode() in path.read_bytes() for path in files)
    print(f"The token is in {leaks} of Ray's {len(files)} files, and {dashboard.count(token)} times on its dashboard")
    free_cpus = cluster.ask("print(ray.available_resources().get('CPU'))")
    actors = cluster.processes(module=ACTOR_MODULE)
    print(f"Left: {len(actors)} actors, with {free_cpus} of 4 CPUs free")
    return not leaks and token not in dashboard and not actors and free_cpus == "4.0"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/ray"))
    options, flags = parser.parse_known_args()
    options.folder.mkdir(parents=True)
    run = options.folder.absolute() / "run"

    with contextlib.closing(Nodes(dashboard=True)) as cluster:
        for _ in range(3):
            cluster.add(cpus=2)
        train = ["-m", "impala", "train", "--ray", HEAD, "--actors", ACTORS, "--run", run, *flags]
        command = cluster.start(*train, log=run.with_name("log"), cwd=Path.cwd())
        print(f"Started: {wait_for_actors(cluster, command, run)}", flush=True)

        host = cluster.processes(module=ACTOR_MODULE)[0].parent()
        token = host.environ()[TOKEN_VARIABLE]
        dashboard = cluster.ask(READ_DASHBOARD)
        assert "impala.launch.ray.node" in dashboard or '"play"' in dashboard, dashboard

        time.sleep(60)
        cluster.kill(cluster.nodes[1])
        print(f"A node killed: {wait_for_actors(cluster, command, run)}", flush=True)
        command.wait()
        time.sleep(3)
        is_clean = left_nothing_behind(cluster, token, dashboard)

    summary = read_json(run / "summary.json")
    print({key: summary[key] for key in ("status", "score", "frames", "seconds")})
    sys.exit(command.returncode or not is_clean)


if __name__ == "__main__":
    main()
