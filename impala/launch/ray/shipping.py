"""The code that travels with a job: this package, and the user's modules that the learner has imported.

The working directory does not travel, because it holds runs, tokens and virtual environments.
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
        for path in _top_level_paths(name, module):
            if name == "impala" or not _is_installed(path):
                found.append(path)
    # The neighbours of a lone module travel too, because an env may import one only once it plays.
    for path in list(found):
        if path.suffix == ".py":
            found.extend(path.parent.glob("*.py"))
    return [path for path in dict.fromkeys(found) if path.exists() and _travels(path.name)]


def files_to_ship(code: list[Path]) -> dict[Path, Path]:
    """Map each file's path in the job to its path here. Raises UsageError if there is too much."""
    files = {}
    size = 0
    for top in code:
        paths = _walk(top) if top.is_dir() else [top]
        for path in paths:
            files[path.relative_to(top.parent)] = path
            size += path.stat().st_size
            if size > MAX_BYTES or len(files) > MAX_FILES:
                limit = f"{MAX_BYTES >> 20} MiB or {MAX_FILES:,} files"
                raise UsageError(f"{top} takes the job over {limit}; move its data out, or install it on every node")
    return files


def _top_level_paths(name: str, module: object) -> list[Path]:
    """Return a package's folders or a lone module's file, and nothing for a submodule, an alias or a built-in."""
    if "." in name:
        return []
    spec = getattr(module, "__spec__", None)
    if spec is None or spec.name != name:
        return []
    if spec.submodule_search_locations:
        return [Path(folder).absolute() for folder in spec.submodule_search_locations]
    if spec.has_location:
        return [Path(spec.origin).absolute()]
    return []


def _walk(top: Path) -> Iterator[Path]:
    for folder_name, subfolders, names in os.walk(top, followlinks=True):
        folder = Path(folder_name)
        is_link_loop = any(folder.samefile(above) for above in folder.parents)
        is_run_folder = ".lock" in names
        is_virtual_environment = "pyvenv.cfg" in names
        if is_link_loop or is_run_folder or is_virtual_environment:
            subfolders.clear()
            continue
        subfolders[:] = filter(_travels, subfolders)
        for name in names:
            if _travels(name) and (folder / name).is_file():
                yield folder / name


def _travels(name: str) -> bool:
    return not (name.startswith(".") or name == "__pycache__" or name.lower().endswith(".token"))


def _is_installed(path: Path) -> bool:
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return True
    # The folder is resolved and not the file, because Debian's sitecustomize.py is a link to elsewhere.
    standard_library = Path(sysconfig.get_path("stdlib")).resolve()
    return path.parent.resolve().is_relative_to(standard_library)
