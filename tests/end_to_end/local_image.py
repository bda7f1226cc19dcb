"""What it takes to build the image with no container registry: a base image made here, and a wheelhouse.

    python -m tests.end_to_end.local_image

does both for this checkout, and prints the base image's name for IMPALA_BASE_IMAGE. It needs root and mmdebstrap.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

SUITES = {"3.11": "bookworm", "3.13": "trixie"}  # The Debian release that has each Python.
PYTHON = sysconfig.get_python_version()
SITE, SITE_IN_IMAGE = Path(sysconfig.get_path("purelib")), f"usr/local/lib/python{PYTHON}/dist-packages"
LIST_LOADED_FILES = "import torch; print(open('/proc/self/maps').read())"


def closure(name, extras=(), found=None):
    """Map an installed distribution, and all that it needs, to their metadata."""
    found = {} if found is None else found
    if (key := canonicalize_name(name)) not in found or extras:
        found[key] = metadata.distribution(name)
        for needed in map(Requirement, found[key].requires or []):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                closure(needed.name, needed.extras, found)
    return found


def is_for_gpus(file):
    """Gigabytes of these can be left out, all but the ones that importing torch loads."""
    return file.startswith(("triton/", "nvidia/", "torch/include/"))


def mounts():
    """The gigabytes that a `mounted` base image lacks."""
    return [f"{SITE / name}:/{SITE_IN_IMAGE}/{name}:ro" for name in ("torch", "nvidia") if (SITE / name).exists()]


def base_image(mounted=False):
    """Return Debian with Python and this environment's torch, which stands in for the CPU build from torch's index."""
    tag = f"impala-rl-test-base:{PYTHON}-{metadata.version('torch').replace('+', '-')}{'-mounted' * mounted}"
    if subprocess.run(["docker", "image", "inspect", tag], capture_output=True).returncode == 0:
        return tag
    assert PYTHON in SUITES and os.getuid() == 0, (
        f"a local base image needs root and Python {' or '.join(SUITES)}; "
        f"or set IMPALA_TEST_BASE_IMAGE=python:3.11-slim to build from the public image"
    )
    with tempfile.TemporaryDirectory() as folder:
        root, listing = Path(folder, "root"), Path(folder, "files")
        # Unpacked and not configured, which is quicker, and all that the Dockerfile needs.
        packages = "--include=python3-venv,dash,coreutils,util-linux,libstdc++6,base-files"
        subprocess.run(["mmdebstrap", "--quiet", "--variant=extract", packages, SUITES[PYTHON], root], check=True)
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        subprocess.run(["chroot", root, "python3", "-m", "compileall", "-q", f"/usr/lib/python{PYTHON}"], check=True)
        files = [str(file) for distribution in closure("torch").values() for file in distribution.files]
        loaded = "" if mounted else subprocess.check_output([sys.executable, "-c", LIST_LOADED_FILES], text=True)
        left_out = ("..", "torch/") if mounted else ".."
        files = [file for file in files if not file.startswith(left_out) and (file in loaded or not is_for_gpus(file))]
        # Not every installer lists the bytecode, without which each container would compile torch again.
        compiled = {cache_from_source(file) for file in files if file.endswith(".py")} - set(files)
        listing.write_text("\n".join([*files, *(file for file in compiled if (SITE / file).exists())]))
        pack = ["tar", "-c", f"--transform=s,^[^.],{SITE_IN_IMAGE}/&,S", "-C", root, ".", "-C", SITE, "-T", listing]
        with subprocess.Popen(pack, stdout=subprocess.PIPE) as tar:
            subprocess.run(["docker", "import", "-", tag], stdin=tar.stdout, stdout=subprocess.DEVNULL, check=True)
        assert tar.returncode == 0
    return tag


def fill_wheelhouse(folder):
    needed, in_base = closure("impala-rl") | closure("hatchling"), closure("torch")
    pins = [f"{name}=={item.version}" for name, item in needed.items() if name != "impala-rl"]
    pins = [pin for pin in pins if pin.partition("==")[0] not in in_base.keys() - {"setuptools"}]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, *pins], check=True)


if __name__ == "__main__":
    fill_wheelhouse(Path(__file__).parents[2] / "docker/wheelhouse")
    print(base_image())
