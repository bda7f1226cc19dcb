"""Compiles the C extension when a wheel is built or the package is installed. Without a compiler, it is left out."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path("impala/native")
LIBRARY = SOURCES / "_kernels.abi3.so"


def compile_command(root: Path, library: Path, *flags: str) -> list[str]:
    """The instruction set is chosen when the code runs, so the result suits every CPU of this architecture."""
    command = [*shlex.split(os.environ.get("CC", "cc")), "-O3", "-std=gnu11", "-fPIC", "-fvisibility=hidden", "-shared"]
    if sysconfig.get_platform().startswith("macosx"):
        command += ["-undefined", "dynamic_lookup"]
    command += ["-isystem", sysconfig.get_path("include"), *flags]
    return [*command, *map(str, sorted((root / SOURCES).glob("*.c"))), "-o", str(library)]


class CompileKernels(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        (root / LIBRARY).unlink(missing_ok=True)  # A running process keeps the old file, and no stale one is left.
        try:
            subprocess.run(compile_command(root, root / LIBRARY), check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The C extension is left out, so Atari will train more slowly: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"].append(str(LIBRARY))
        build_data["pure_python"] = False
        build_data["tag"] = f"cp311-abi3-{platform}"
