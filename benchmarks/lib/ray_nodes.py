"""A real Ray cluster on this machine, in a network namespace that nothing else can reach."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from lib.processes import kill_tree

HEAD = "127.0.0.2:6379"
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_health_check_period_ms": "500",  # Or Ray takes up to 20 s to give a node up.
    "RAY_raylet_start_wait_time_s": "300",  # Or on a busy machine a node gives up starting.
    "RAY_worker_niceness": "0",  # Or actors get almost no CPU beside other work.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]


def can_isolate() -> bool:
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0


class Nodes:
    """Each has a loopback address of its own, and starts in an empty folder with nothing on its import path."""

    def __init__(self, dashboard: bool = False) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # Short, for Ray puts its sockets there.
        self.nodes: list[psutil.Popen] = []
        self._dashboard = dashboard
        self._key = secrets.token_hex(32)  # Ray's own token.
        self._started: list[psutil.Popen] = []
        hold = [*_UNSHARE, "sh", "-c", "ip link set lo up && echo && cat"]
        self._namespace = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._namespace.stdout.readline()

    def start(self, *arguments: object, log: Path, cwd: Path) -> psutil.Popen:
        """Run Python in the namespace."""
        enter = ["nsenter", f"--target={self._namespace.pid}", "--user", "--net", "--preserve-credentials"]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | _SETTINGS
        env |= {"HOME": str(self.folder), "RAY_TMPDIR": str(self.folder), "STARTED_AS": f"{self.folder}/{log.name}/"}
        env["RAY_AUTH_TOKEN"] = self._key
        with log.open("wb") as file:
            command = [*enter, sys.executable, *map(str, arguments)]
            self._started.append(psutil.Popen(command, stdout=file, stderr=file, cwd=cwd, env=env))
        return self._started[-1]

    def ask(self, code: str) -> str:
        """Run a line of Python as a job of its own, and return the last line that it prints."""
        log = self.folder / "question"
        self.start("-c", f"import ray; ray.init({HEAD!r}); {code}", log=log, cwd=self.folder).wait(300)
        return log.read_text().splitlines()[-1]

    def add(self, cpus: int) -> psutil.Popen:
        """Start a node, and wait until it runs. The first is the head."""
        role = [f"--address={HEAD}"] if self.nodes else ["--head", f"--include-dashboard={self._dashboard}"]
        flags = ["--block", "--disable-usage-stats", f"--num-cpus={cpus}", "--object-store-memory=80000000"]
        flags += [f"--node-ip-address=127.0.0.{2 + len(self.nodes)}", "--dashboard-agent-listen-port=0"]
        flags += ["--min-worker-port=0", "--max-worker-port=0"]
        log = self.folder / f"node-{len(self.nodes)}"
        node = self.start("-um", "ray.scripts.scripts", "start", *role, *flags, log=log, cwd=self.folder)
        self.nodes.append(node)
        while "Ray runtime started" not in log.read_text():
            if node.poll() is not None:
                raise RuntimeError(f"a Ray node did not start:\n{log.read_text()}")
            time.sleep(0.2)
        return node

    def processes(self, node: psutil.Popen | None = None, module: str | None = None) -> list[psutil.Process]:
        """Find what a node, or anything here, has started, even if it has lost its parent since."""
        wanted = f"{self.folder}/node-{self.nodes.index(node)}/" if node else f"{self.folder}/"
        found = []
        for process in psutil.process_iter(["environ", "cmdline"]):
            mark = (process.info["environ"] or {}).get("STARTED_AS", "")
            if mark.startswith(wanted) and (module is None or module in (process.info["cmdline"] or [])):
                found.append(process)
        return found

    def kill(self, node: psutil.Popen | None = None) -> None:
        """End a node as a power cut would, or else everything."""
        for process in [node] if node else self._started:
            kill_tree(process)
        for process in self.processes(node):
            kill_tree(process)

    def close(self) -> None:
        self.kill()
        self._namespace.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)
