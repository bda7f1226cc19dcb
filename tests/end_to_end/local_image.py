"""What it takes to build the image with no container registry: a base image that is made here, and a wheelhouse.

    python -m tests.end_to_end.local_image

makes both for this checkout, and prints the base image's name for IMPALA_BASE_IMAGE. It needs root and mmdebstrap.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
SUITES = {"3.11": "bookworm", "3.13": "trixie"}  # The Debian release that has each Python.
PYTHON = sysconfig.get_python_version()
SITE = Path(sysconfig.get_path("purelib"))
SITE_IN_IMAGE = f"usr/local/lib/python{PYTHON}/dist-packages"
LIST_LOADED_FILES = "import torch; print(open('/proc/self/maps').read())"


def with_requirements(name, extras=(), found=None):
    """Map the names of an installed distribution, and of all that it needs, to their metadata."""
    found = {} if found is None else found
    key = canonicalize_name(name)
    if key in found and not extras:
        return found
    found[key] = metadata.distribution(name)
    for needed in map(Requirement, found[key].requires or []):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            with_requirements(needed.name, needed.extras, found)
    return found


def mounts():
    """Return the volumes that supply the gigabytes which a `mounted` base image lacks."""
    return [f"{SITE / name}:/{SITE_IN_IMAGE}/{name}:ro" for name in ("torch", "nvidia") if (SITE / name).exists()]


def base_image(mounted=False):
    """Return Debian with Python and this environment's torch, which stands in for the CPU build from torch's index."""
    torch_version = metadata.version("torch").replace("+", "-")
    tag = f"impala-rl-test-base:{PYTHON}-{torch_version}"
    if mounted:
        tag += "-mounted"
    if subprocess.run(["docker", "image", "inspect", tag], capture_output=True).returncode == 0:
        return tag
    assert PYTHON in SUITES and os.getuid() == 0, (
        f"a local base image needs root and Python {' or '.join(SUITES)}; "
        f"or set IMPALA_TEST_BASE_IMAGE=python:3.11-slim to build from the public image"
    )
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        unpack_debian(root)
        listing = Path(folder, "files")
        listing.write_text("\n".join(torch_files(mounted)))
        pack = ["tar", "-c", f"--transform=s,^[^.],{SITE_IN_IMAGE}/&,S", "-C", root, ".", "-C", SITE, "-T", listing]
        with subprocess.Popen(pack, stdout=subprocess.PIPE) as tar:
            subprocess.run(["docker", "import", "-", tag], stdin=tar.stdout, stdout=subprocess.DEVNULL, check=True)
        assert tar.returncode == 0
    return tag


def unpack_debian(root):
    """The packages are not configured, because that is slow and the Dockerfile does not need it."""
    packages = "--include=python3-venv,dash,coreutils,util-linux,libstdc++6,base-files,gcc,libc6-dev,python3-dev"
    subprocess.run(["mmdebstrap", "--quiet", "--variant=extract", packages, SUITES[PYTHON], root], check=True)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    subprocess.run(["chroot", root, "python3", "-m", "compileall", "-q", f"/usr/lib/python{PYTHON}"], check=True)


def torch_files(mounted):
    """List the files of torch and its requirements that go into the image, relative to site-packages."""
    loaded = "" if mounted else subprocess.check_output([sys.executable, "-c", LIST_LOADED_FILES], text=True)
    left_out = ("..", "torch/") if mounted else ("..",)
    files = []
    for distribution in with_requirements("torch").values():
        for file in map(str, distribution.files):
            # Gigabytes of these can be left out: all but those that importing torch loads.
            is_for_gpus = file.startswith(("triton/", "nvidia/", "torch/include/")) and file not in loaded
            if not is_for_gpus and not file.startswith(left_out):
                files.append(file)
    # Not every installer lists the bytecode, without which each container would compile torch again.
    compiled = {cache_from_source(file) for file in files if file.endswith(".py")} - set(files)
    return files + [file for file in compiled if (SITE / file).exists()]


def fill_wheelhouse(folder):
    # The image is built from pyproject.toml, which an editable install's own metadata may be older than.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = with_requirements("hatchling")
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["prometheus"]):
        with_requirements(requirement.name, requirement.extras, needed)
    in_base_image = with_requirements("torch").keys() - {"setuptools"}
    names = needed.keys() - in_base_image
    pins = [f"{name}=={needed[name].version}" for name in sorted(names)]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, *pins], check=True)


if __name__ == "__main__":
    fill_wheelhouse(ROOT / "docker/wheelhouse")
    print(base_image())
