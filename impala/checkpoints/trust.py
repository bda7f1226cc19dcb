"""Decides whether the code that a checkpoint or a run folder names may run, before any of it is imported.

A stored config can name any function as its env, with arguments of its author's choice. So a stored name runs only if

- the user gave `--trust`, or named the same thing in this command;
- it is the user's own: defined in a file under the working directory that is neither installed nor part of a run; or
- it is clearly harmless: a registered env id, a PettingZoo `env` or `parallel_env`, or a class of the kind that the
  setting is for. An env must also have only plain arguments, which cannot be a path, an address or a name of code.
"""

import ast
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.source_code import Definition, Module, SourceReader
from impala.config.defaults import Layer, merge
from impala.config.layers import validate
from impala.config.schema import Config, opponent_kind
from impala.config.secrets import redacted_args
from impala.envs.multitask import task_names
from impala.errors import UsageError
from impala.system.redaction import PLACEHOLDER
from impala.system.text import one_line

ENV_SETTINGS = ("env", "env_wrapper")
_MODEL_SETTINGS = ("model.torso", "model.encoder", "model.core")
POLICY_SETTINGS = (*ENV_SETTINGS, "opponent", *_MODEL_SETTINGS)
TRAINING_SETTINGS = (*POLICY_SETTINGS, "algo")

_ENV_BASES = frozenset(
    {
        "gymnasium.core.Env",
        "gymnasium.vector.vector_env.VectorEnv",
        "pettingzoo.utils.env.ParallelEnv",
        "pettingzoo.utils.env.AECEnv",
    }
)
_HARMLESS_BASES = {
    "env": _ENV_BASES,
    "env_wrapper": _ENV_BASES,  # A wrapper is an env too.
    "opponent": frozenset(),
    **dict.fromkeys(_MODEL_SETTINGS, frozenset({"torch.nn.modules.module.Module"})),
    "algo": frozenset({"impala.algorithms.base.Algorithm"}),
}
_FIRST_ARGUMENT = {
    "env_wrapper": "env",
    "opponent": "observation",
    "model.torso": "shape",
    "model.encoder": "space",
    "model.core": "features",
    "algo": "agent, settings",
}
_PLAIN_TEXT = re.compile(r"[\w +-]*")
_MAX_MODULES_SEARCHED = 32  # For the call that registers a package's envs.


class Call(NamedTuple):
    """Something that a setting names, and the stored keyword arguments that it would be given."""

    setting: str
    name: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        shown = [f"{key}={value!r:.200}" for key, value in redacted_args(self.arguments).items()]
        if self.setting in _FIRST_ARGUMENT:
            shown.append(_FIRST_ARGUMENT[self.setting])
        return one_line(f"{self.setting}: {self.name}({', '.join(shown)})")


class Consent:
    """What the user has agreed to run: everything with `trust`, and otherwise the settings that they `named`."""

    def __init__(self, trust: bool = False, named: Layer | None = None) -> None:
        self._trust = trust
        self._named = named or {}

    def check_overridden(self, source: Path, stored: Layer, settings: tuple[str, ...]) -> None:
        """Raise UsageError unless the stored settings may run, once the user's own have been laid over them."""
        self.check(source, merge(stored, self._named), settings)

    def check(self, source: Path, stored: Layer, settings: tuple[str, ...]) -> None:
        """Raise UsageError unless the code that `settings` name may run. `source` is where they were stored."""
        if self._trust:
            return
        named = {(call.setting, call.name) for call in _calls(self._named)}
        named_arguments = _code_settings(self._named).env_args
        judge = _Judge(source)
        refused = []
        for call in _calls(stored):
            if call.setting not in settings or (call.setting, call.name) in named:
                continue
            theirs = [value for key, value in call.arguments.items() if named_arguments.get(key) != value]
            if not judge.allows(call, has_plain_arguments=_is_plain(theirs)):
                refused.append(f"  {call}")
        if refused:
            problem = f"{source} names code that is not known to be yours or harmless, so it was not run:"
            remedy = "if you trust its author, add --trust (in Python, trust=True)"
            raise UsageError("\n".join([one_line(problem), *refused, remedy]))


class _Judge:
    """Tells the user's own code and harmless code from the rest, for names that were read from `source`."""

    def __init__(self, source: Path) -> None:
        self._reader = SourceReader()
        self._working_directory = Path.cwd().resolve()
        self._foreign_folder = _foreign_folder(source, self._working_directory)

    def allows(self, call: Call, has_plain_arguments: bool) -> bool:
        module_name, _, attribute = call.name.rpartition(":")
        if not module_name:  # A built-in choice, or a registered id.
            return has_plain_arguments or self._is_own_id(attribute)
        if self._is_foreign(self._working_directory):
            return False  # The working directory comes first on the path, so its files could replace any module.
        if module_name == "__main__":
            return self._allows_from_script(call, attribute, has_plain_arguments)
        if not self._reader.is_installed(module_name.partition(".")[0]):
            return True  # It cannot run, and a policy can act without its env.
        module = self._reader.module(module_name)
        if module is None or module.file.stem == "__main__" or self._is_foreign(module.file):
            return False
        if call.setting == "env" and not attribute.isidentifier():  # The module is imported to register this id.
            return self._allows_id(module, attribute, has_plain_arguments)

        definition = self._reader.definition(f"{module_name}.{attribute}")
        if definition is None or self._is_foreign(definition.module.file):
            return False
        if self._is_own(module.file) and self._is_own(definition.module.file):
            return True
        # Importing a module runs all of it, so a harmless class does not vouch for every script that imports it.
        may_import = self._is_own(module.file) or module.package == definition.module.package
        return may_import and has_plain_arguments and self._is_harmless(call.setting, definition)

    def _allows_from_script(self, call: Call, attribute: str, has_plain_arguments: bool) -> bool:
        """The script that is running is the user's own, but what it has imported may not be."""
        found = vars(sys.modules["__main__"]).get(attribute)
        if found is None:
            return attribute.isidentifier() or has_plain_arguments
        home = getattr(found, "__module__", None)
        if home == "__main__":
            return True
        original = call._replace(name=f"{home}:{getattr(found, '__qualname__', '')}")
        return home in sys.modules and self.allows(original, has_plain_arguments)

    def _allows_id(self, module: Module, env_id: str, has_plain_arguments: bool) -> bool:
        for registrar in self._with_imported_siblings(module):
            if _registers_envs(registrar):
                is_own_id = self._is_own(registrar.file) and _mentions(registrar, env_id)
                if has_plain_arguments or is_own_id:
                    return True
        return False

    def _with_imported_siblings(self, module: Module) -> Iterator[Module]:
        """Yield a module, and then the modules of its package that it imports, the nearest first."""
        queue = [module]
        for current in queue:
            yield current
            for imported in current.imports().values():
                if imported.partition(".")[0] != module.package or len(queue) == _MAX_MODULES_SEARCHED:
                    continue
                sibling = self._reader.module(imported) or self._reader.module(imported.rpartition(".")[0])
                if sibling is not None and sibling not in queue:
                    queue.append(sibling)

    def _is_harmless(self, setting: str, definition: Definition) -> bool:
        if setting == "env" and definition.name in ("env", "parallel_env"):  # PettingZoo's names for its factories.
            return any(name.partition(".")[0] == "pettingzoo" for name in definition.module.imports().values())
        return self._reader.inherits(definition, _HARMLESS_BASES[setting])

    def _is_own_id(self, env_id: str) -> bool:
        """Say whether this process has registered the id for an env of the user's own."""
        spec = gymnasium.registry.get(env_id)
        if spec is None:
            return False
        entry_point = spec.entry_point
        home = entry_point.partition(":")[0] if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
        if home == "__main__":
            return True
        module = self._reader.module(home)
        return module is not None and self._is_own(module.file)

    def _is_own(self, file: Path) -> bool:
        file = file.resolve()
        return file.is_relative_to(self._working_directory) and not _is_installed(file) and not self._is_foreign(file)

    def _is_foreign(self, path: Path) -> bool:
        """Say whether a path is among the files that came with the stored run, or with any other run."""
        for folder in path.absolute().parents:
            if self._working_directory in folder.parents and RunFolder(folder).holds_a_run():
                return True
        if self._foreign_folder is None:
            return False
        return any(form.is_relative_to(self._foreign_folder) for form in (path.absolute(), path.resolve()))


def _foreign_folder(source: Path, working_directory: Path) -> Path | None:
    """Return the folder whose files may have come from the same stranger as `source`."""
    if source.is_dir():
        return source.resolve()
    folder = source.absolute().parent.resolve()
    for candidate in (folder, folder.parent):  # A run keeps checkpoints at its top, and one level down.
        if RunFolder(candidate).holds_a_run():
            return candidate
    # A single file that was copied into the user's project brought nothing with it.
    return None if working_directory.is_relative_to(folder) else folder


def _is_installed(file: Path) -> bool:
    """Say whether a file is a library's. A virtual environment, or this package, may be under the working directory."""
    if "site-packages" in file.parts or "dist-packages" in file.parts:
        return True
    this_package = Path(__file__).parents[1]
    libraries = [this_package, Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("scripts"))]
    return any(file.is_relative_to(library.resolve()) for library in libraries)


def _registers_envs(module: Module) -> bool:
    imports = module.imports()
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Call):
            first, dot, rest = ast.unparse(node.func).partition(".")
            called = imports.get(first, "") + dot + rest
            if called.startswith("gymnasium.") and called.endswith(".register"):
                return True
    return False


def _mentions(module: Module, text: str) -> bool:
    return any(isinstance(node, ast.Constant) and node.value == text for node in ast.walk(module.tree))


def _is_plain(value: object) -> bool:
    """Say whether a value holds only numbers and words, and so no path, address, variable or name of code."""
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(_is_plain(item) for item in value)
    if isinstance(value, str):
        return value == PLACEHOLDER or _PLAIN_TEXT.fullmatch(value) is not None
    return True


def _calls(layer: Layer) -> list[Call]:
    """List what a layer names."""
    config = _code_settings(layer)
    calls = []
    if "env" in layer:
        calls += [Call("env", name, config.env_args) for name in task_names(config.env)]
    calls += [Call("env_wrapper", name, {}) for name in config.env_wrapper]
    if opponent_kind(config.opponent) == "function":
        calls.append(Call("opponent", config.opponent, {}))
    calls.append(Call("model.torso", config.model.torso, {}))
    calls.append(Call("model.encoder", config.model.encoder, {}))
    calls.append(Call("model.core", config.model.core, {}))
    calls.append(Call("algo", config.algo, {}))
    return calls


def _code_settings(layer: Layer) -> Config:
    """Validate only the settings that name code or are passed to it."""
    settings: Layer = {
        key: layer[key] for key in ("env", "env_args", "env_wrapper", "opponent", "algo") if key in layer
    }
    model = layer.get("model")
    if isinstance(model, dict):
        settings["model"] = {key: value for key, value in model.items() if f"model.{key}" in _MODEL_SETTINGS}
    return validate(Config, settings)
