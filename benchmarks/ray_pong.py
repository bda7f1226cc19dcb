"""Trains Pong on a Ray cluster of three nodes on this machine, and kills one of them a minute in.

    python benchmarks/ray_pong.py --stop-at-score 18

Flags that it does not know go to `impala train`. It also looks for the token in Ray's logs and dashboard.
"""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path

from ray_nodes import HEAD, Nodes

from impala.wire.keys import TOKEN_VARIABLE

ACTOR = "impala.actor.worker"
PAGES = ["api/jobs/", *(f"api/v0/{kind}?detail=1" for kind in ("tasks", "workers", "runtime_envs", "placement_groups"))]
PAGES += ["nodes?view=summary"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("runs/ray"))
    options, flags = parser.parse_known_args()
    options.folder.mkdir(parents=True)
    run = options.folder.absolute() / "run"

    with contextlib.closing(Nodes(dashboard=True)) as cluster:
        nodes = [cluster.add(cpus=2) for _ in range(3)]
        train = "-m", "impala", "train", "--ray", HEAD, "--actors", 3, "--run", run, *flags
        command = cluster.start(*train, log=options.folder / "log", cwd=Path.cwd())

        def await_three(since: float) -> str:
            while command.poll() is None:
                time.sleep(0.5)
                status = json.loads(file.read_text()) if (file := run / "status.json").exists() else {"actors": []}
                counts = [len(cluster.processes(node, ACTOR)) for node in nodes]
                playing = [actor for actor in status["actors"] if actor["state"] in ("acting", "waiting")]
                if len(playing) == sum(counts) == 3 and time.monotonic() > since + 15:  # The dead take 10 s to show.
                    return f"after {time.monotonic() - since:.0f} s, the nodes have {counts} actors at play"
            sys.exit(f"the command ended; see {options.folder / 'log'}")

        print(f"Started: {await_three(time.monotonic())}", flush=True)
        token = cluster.processes(module=ACTOR)[0].parent().environ()[TOKEN_VARIABLE]
        fetch = f"b''.join(urlopen(Request('http://127.0.0.1:8265/' + page, None, key)).read() for page in {PAGES})"
        key = "{'Authorization': 'Bearer ' + os.environ['RAY_AUTH_TOKEN']}"
        shown = cluster.ask(f"import os; from urllib.request import Request, urlopen; key = {key}; print({fetch})")
        assert "impala.launch.ray.node" in shown or '"play"' in shown, shown
        time.sleep(60)
        cluster.kill(nodes[1])
        print(f"A node killed: {await_three(time.monotonic())}", flush=True)
        command.wait()

        time.sleep(3)
        files = [path for path in cluster.folder.rglob("*") if path.is_file()]
        leaks = sum(token.encode() in path.read_bytes() for path in files)
        print(f"The token is in {leaks} of Ray's {len(files)} files, and {shown.count(token)} times on its dashboard")
        free = cluster.ask("print(ray.available_resources().get('CPU'))")
        print(f"Left: {len(cluster.processes(module=ACTOR))} actors, with {free} of 4 CPUs free")
        is_clean = not (leaks or token in shown or cluster.processes(module=ACTOR)) and free == "4.0"
    summary = json.loads((run / "summary.json").read_text())
    print({key: summary[key] for key in ("status", "score", "frames", "seconds")})
    sys.exit(command.returncode or not is_clean)


if __name__ == "__main__":
    main()
