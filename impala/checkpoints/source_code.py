"""Finds what a `module:name` stands for by reading source code, because importing a module would run it."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

_MAX_ALIASES = 16  # Imports and assignments that are followed from one name, which also ends any cycle of them.


class Module:
    """The parsed source of a module."""

    def __init__(self, name: str, file: Path, tree: ast.Module) -> None:
        self.name = name
        self.file = file
        self.tree = tree
        self.package = name.partition(".")[0]

    def imports(self) -> dict[str, str]:
        """Map each name that an import binds, anywhere in the module, to the dotted name of what it imports."""
        imported: dict[str, str] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= self._bound_by(node)
        return imported

    def full_name(self, expression: ast.expr) -> str | None:
        """Return the dotted name that an expression such as `gym.Env` or `Env[int, int]` refers to in this module."""
        if isinstance(expression, ast.Subscript):
            return self.full_name(expression.value)
        if isinstance(expression, ast.Name):
            return f"{self.name}.{expression.id}"
        if isinstance(expression, ast.Attribute):
            owner = self.full_name(expression.value)
            return owner and f"{owner}.{expression.attr}"
        return None

    def binding(self, name: str) -> ast.stmt | str | None:
        """Return the statement that defines a global name, or the dotted name of which it is an alias."""
        found: ast.stmt | str | None = None
        for statement in _global_statements(self.tree):
            if isinstance(statement, ast.FunctionDef | ast.ClassDef) and statement.name == name:
                found = statement
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                found = self._bound_by(statement).get(name, found)
            elif isinstance(statement, ast.Assign | ast.AnnAssign) and name in _assigned_names(statement):
                found = (statement.value and self.full_name(statement.value)) or statement
        return found

    def star_imports(self) -> list[str]:
        """List the modules from which this one imports every name."""
        imports = [node for node in _global_statements(self.tree) if isinstance(node, ast.ImportFrom)]
        return [self._source_of(node) for node in imports if node.names[0].name == "*"]

    def _bound_by(self, statement: ast.Import | ast.ImportFrom) -> dict[str, str]:
        bound = {}
        for alias in statement.names:
            if isinstance(statement, ast.ImportFrom):
                bound[alias.asname or alias.name] = f"{self._source_of(statement)}.{alias.name}"
            elif alias.asname:
                bound[alias.asname] = alias.name
            else:
                package = alias.name.partition(".")[0]
                bound[package] = package
                bound[alias.name] = alias.name
        return bound

    def _source_of(self, statement: ast.ImportFrom) -> str:
        if statement.level == 0:
            return statement.module or ""
        parts = self.name.split(".")
        levels_up = statement.level - 1 if self.file.name == "__init__.py" else statement.level
        parts = parts[: len(parts) - levels_up]
        if statement.module:
            parts.append(statement.module)
        return ".".join(parts)


class Definition(NamedTuple):
    """A function, a class or an assignment at the top level of a module."""

    module: Module
    name: str
    statement: ast.stmt


class SourceReader:
    """Finds modules where an import would, with the working directory on the path, and parses each of them once."""

    def __init__(self) -> None:
        importlib.invalidate_caches()
        self._modules: dict[str, Module | None] = {}

    def is_installed(self, package: str) -> bool:
        return package in sys.modules or _find_spec(package) is not None

    def module(self, name: str) -> Module | None:
        """Return None if there is no such module, or if it has no Python source."""
        if name not in self._modules:
            self._modules[name] = _parse(name)
        return self._modules[name]

    def definition(self, dotted_name: str, aliases_left: int = _MAX_ALIASES) -> Definition | None:
        """Follow a name such as `gymnasium.Env` through imports and aliases, to the statement that defines it."""
        parts = dotted_name.split(".")
        if aliases_left == 0:
            return None
        for length in reversed(range(1, len(parts))):
            module = self.module(".".join(parts[:length]))
            if module is not None:
                return self._definition_in(module, parts[length:], aliases_left - 1)
        return None

    def inherits(self, definition: Definition, bases: frozenset[str], levels_left: int = _MAX_ALIASES) -> bool:
        """Say whether this is a class that has one of `bases` among its ancestors, each named where it is defined."""
        if not isinstance(definition.statement, ast.ClassDef) or levels_left == 0:
            return False
        for expression in definition.statement.bases:
            name = definition.module.full_name(expression)
            parent = self.definition(name) if name else None
            if parent is None or parent == definition:
                continue
            if f"{parent.module.name}.{parent.name}" in bases or self.inherits(parent, bases, levels_left - 1):
                return True
        return False

    def _definition_in(self, module: Module, attributes: list[str], aliases_left: int) -> Definition | None:
        name, *rest = attributes
        binding = module.binding(name)
        if isinstance(binding, ast.stmt):
            return None if rest else Definition(module, name, binding)
        if binding is not None:
            return self.definition(".".join([binding, *rest]), aliases_left)
        for source in reversed(module.star_imports()):
            found = self.definition(".".join([source, *attributes]), aliases_left)
            if found is not None:
                return found
        return None


def _global_statements(node: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements that run when a module is imported, those under `if` and `try` included."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if isinstance(child, ast.If | ast.Try | ast.With):
            yield from _global_statements(child)


def _assigned_names(statement: ast.Assign | ast.AnnAssign) -> list[str]:
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _parse(name: str) -> Module | None:
    spec = _find_spec(name)
    if spec is None or spec.origin is None or not spec.origin.endswith(".py"):
        return None
    file = Path(spec.origin)
    try:
        return Module(name, file, ast.parse(file.read_bytes()))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def _find_spec(name: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this does not import the packages above a submodule."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent_name, _, last = name.rpartition(".")
    if not last.isidentifier():
        return None
    if parent_name:
        parent = _find_spec(parent_name)
        if parent is None or not parent.submodule_search_locations:
            return None
        return PathFinder.find_spec(last, list(parent.submodule_search_locations))

    original_path = list(sys.path)
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            # A namespace package would look for its folders again once the path has been put back.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec
    finally:
        sys.path[:] = original_path
