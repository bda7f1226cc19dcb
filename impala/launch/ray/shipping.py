"""The code that travels with a job: this package, and the user's modules that the learner has imported.

Not the working directory, which holds runs, tokens and virtual environments.
"""

import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from impala.errors import UsageError

MAX_BYTES = 100 * 2**20
MAX_FILES = 10_000


def user_code() -> list[Path]:
    """List the file or folders of each imported top-level module that is not installed, and this package's."""
    found = []
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__spec__", None) if "." not in name else None
        if spec is None or spec.name != name:
            continue
        places = spec.submodule_search_locations or [spec.origin] * spec.has_location
        found += [Path(place).absolute() for place in places if name == "impala" or not _is_installed(Path(place))]
    # An env may import a neighbour only once it plays.
    found += [other for path in found if path.suffix == ".py" for other in path.parent.glob("*.py")]
    return [path for path in dict.fromkeys(found) if path.exists() and _travels(path.name)]


def files_to_ship(code: list[Path]) -> dict[Path, Path]:
    """Map each file's place in the job to its place here."""
    files, size = {}, 0
    for top in code:
        for path in _walk(top) if top.is_dir() else [top]:
            files[path.relative_to(top.parent)] = path
            size += path.stat().st_size
            if size > MAX_BYTES or len(files) > MAX_FILES:
                limit = f"{MAX_BYTES >> 20} MiB or {MAX_FILES:,} files"
                raise UsageError(f"{top} takes the job over {limit}; move its data out, or install it on every node")
    return files


def _walk(top: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(top, followlinks=True):
        is_loop = any(Path(folder).samefile(above) for above in Path(folder).parents)
        stays = is_loop or ".lock" in names or "pyvenv.cfg" in names  # A run folder, or a virtual environment.
        subfolders[:] = [] if stays else filter(_travels, subfolders)
        if not stays:
            yield from (path for name in names if _travels(name) and (path := Path(folder, name)).is_file())


def _travels(name: str) -> bool:
    return not (name.startswith(".") or name == "__pycache__" or name.lower().endswith(".token"))


def _is_installed(path: Path) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    # By its folder, for Debian's sitecustomize.py is a link to elsewhere.
    return in_packages or path.parent.resolve().is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
