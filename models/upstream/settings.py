"""Reads upstream configurations as data. They are parsed but never executed, and every setting is checked."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast

from ...data.files import read_text
from ...data.yaml_files import MAX_BYTES, read_yaml
from ...errors import DiffdetError, first_line

_MAX_SETTINGS = 100_000
_MAX_BASES = 16  # the length of a chain of _BASE_ files

Value = TypeVar("Value")
Number = TypeVar("Number", int, float)


class Settings:
    """A configuration's values by dotted path, such as "model.backbone.depth".

    It records which settings have been checked, so that `refuse_unchecked` can refuse the unknown ones.
    """

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self.values, self.source = values, source
        self._checked: set[str] = set()

    def error_for(self, path: str, wanted: str) -> DiffdetError:
        """Return the error for a setting that is not supported. `wanted` describes what would be."""
        value = f"is {self.values[path]!r:.80}" if path in self.values else "is not set"
        return DiffdetError(f"in {self.source}, {path} {value}, which diffdet does not support; it needs {wanted}")

    def read(self, path: str, default: Value) -> Value:
        """Return a setting, which must have the same type as `default`. An int passes for a float."""
        self._checked.add(path)
        value = self.values.get(path, default)
        kinds = (int, float) if isinstance(default, float) else type(default)
        if not isinstance(value, kinds):
            raise self.error_for(path, f"a value like {default!r}")
        return cast(Value, value)

    def number(self, path: str, default: Number, low: float, high: float) -> Number:
        """Return a setting that must be a number from `low` to `high`."""
        value = self.read(path, default)
        if not low <= value <= high:
            raise self.error_for(path, f"{low} to {high}")
        return value

    def divisor(self, path: str, default: int, of: int) -> int:
        """Return a setting that must be a divisor of the number `of`."""
        value = self.number(path, default, 1, of)
        if of % value:
            raise self.error_for(path, f"a divisor of {of}")
        return value

    def numbers(self, path: str, default: tuple[float, ...], low: float, high: float) -> tuple[float, ...]:
        """Return a setting that must be as many numbers as `default` has, each from `low` to `high`."""
        values = self.read(path, default)
        if len(values) != len(default) or not all(isinstance(x, int | float) and low <= x <= high for x in values):
            raise self.error_for(path, f"{len(default)} numbers from {low} to {high}")
        return values

    def expect(self, prefix: str, allowed: Mapping[str, object]) -> None:
        """Refuse any of these settings that is present with another value. A set lists alternatives."""
        for name, wanted in allowed.items():
            path = prefix + name
            self._checked.add(path)
            options = list(wanted) if isinstance(wanted, set) else [wanted]
            if path in self.values and self.values[path] not in options:
                raise self.error_for(path, " or ".join(sorted(map(repr, options))))

    def ignore(self, *prefixes: str) -> None:
        """Accept any value of the settings whose paths start with one of `prefixes`."""
        self._checked.update(path for path in self.values if path.startswith(prefixes))

    def refuse_unchecked(self, prefix: str, harmless: str) -> None:
        """Refuse any setting under `prefix` that has not been checked, unless it matches the pattern `harmless`."""
        for path in self.values:
            if path.startswith(prefix) and path not in self._checked and not re.search(harmless, path):
                raise self.error_for(path, "that setting removed")


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of every setting in a nested configuration. Lists become tuples."""
    if isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}".lstrip("."), item)
    elif isinstance(value, list | tuple):
        yield path, tuple("[...]" if isinstance(item, list) else item for item in value)
    elif path.endswith(".type") and isinstance(value, str):
        yield path, re.sub(r"^(mm\w+|ai4rs)\.", "", value)  # a registry's scope, as in "mmdet.FPN"
    else:
        yield path, value


def _flatten(tree: dict[str, Any], source: str) -> dict[str, Any]:
    leaves = _leaves("", tree)
    flat = dict(islice(leaves, _MAX_SETTINGS))
    if next(leaves, None):
        raise DiffdetError(f"{source} has over {_MAX_SETTINGS:,} settings; check that it is a configuration")
    return flat


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise DiffdetError(f"the configuration {path} does not exist; check the path")
    return path


def read_config(path: Path) -> str:
    return read_text(_existing(path), MAX_BYTES)


def _literal(node: ast.expr) -> Any:
    """Evaluate a literal, or a `dict(...)` of literals. Any other expression becomes a text that no setting accepts."""
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict" and not node.args:
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        return {_literal(key): _literal(value) for key, value in zip(node.keys, node.values, strict=True) if key}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return f"the expression {ast.unparse(node)}"


def from_python(text: str, source: str) -> Settings:
    """Parse an mmengine configuration in its resolved form, which has only assignments of literals."""
    try:
        tree = {
            target.id: _literal(statement.value)
            for statement in ast.parse(text).body
            if isinstance(statement, ast.Assign)
            for target in statement.targets
            if isinstance(target, ast.Name)
        }
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise DiffdetError(f"cannot parse {source} ({first_line(error)}); pass the resolved one as --config") from None
    if "_base_" in tree or not isinstance(tree.get("model"), dict):
        raise DiffdetError(f"{source} is not a resolved configuration; use the copy in the training run's folder")
    return Settings(_flatten(tree, source), source)


def from_yaml(path: Path) -> Settings:
    """Read a detectron2 configuration, whose values override those of its `_BASE_` files."""
    values: dict[str, Any] = {}
    source = str(path)
    for _ in range(_MAX_BASES):
        tree = read_yaml(_existing(path))
        if not isinstance(tree, dict):
            raise DiffdetError(f"cannot parse {path} (it holds no settings); correct it")
        values = {**_flatten(tree, str(path)), **values}
        base = values.pop("_BASE_", None)
        if base is None:
            break
        path = path.parent / str(base)
    else:
        raise DiffdetError(f"the _BASE_ files of {source} run in a circle; correct them")
    for key, value in values.items():
        if isinstance(value, str):  # detectron2 reads "(1, 2)" and "1e-4" as Python would
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                parsed = ast.literal_eval(value)
                values[key] = tuple(parsed) if isinstance(parsed, list) else parsed
    return Settings(values, source)
