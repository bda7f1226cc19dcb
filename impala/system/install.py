"""Tells a user how to install one of this package's extras."""

import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

_DISTRIBUTION = "impala-rl"


def install_command(extra: str) -> str:
    """Return a command that installs an extra from wherever this package was installed from.

    It never asks an index for the package by name. That name is not registered, so a stranger could claim it.
    """
    pip = f"{shlex.quote(sys.executable)} -m pip install"
    origin = _origin()
    url = urlsplit(origin.get("url", ""))
    subdirectory = origin.get("subdirectory", "")

    if "vcs_info" in origin or url.scheme not in ("", "file"):
        address = origin["url"]
        if "vcs_info" in origin:
            address = f"{origin['vcs_info']['vcs']}+{address}@{origin['vcs_info']['commit_id']}"
        if subdirectory:
            address += f"#subdirectory={subdirectory}"
        requirement = f"{_DISTRIBUTION}[{extra}] @ {address}"
        return f"{pip} {shlex.quote(requirement)}"

    path = Path(unquote(url.path), subdirectory)
    if url.scheme == "file" and path.exists():
        if origin.get("dir_info", {}).get("editable"):
            pip += " --editable"
        return f"{pip} {shlex.quote(f'{path}[{extra}]')}"
    return f"{pip} '.[{extra}]' in a checkout of {_DISTRIBUTION}"


def _origin() -> dict[str, Any]:
    """Return what the installer recorded about the package's source (PEP 610), or nothing if it recorded none."""
    try:
        text = metadata.distribution(_DISTRIBUTION).read_text("direct_url.json")
    except metadata.PackageNotFoundError:  # It runs from a checkout that was never installed.
        return {}
    origin: dict[str, Any] = json.loads(text or "{}")
    return origin
