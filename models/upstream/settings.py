"""Upstream configurations as data: parsed, never executed, and accounted for setting by setting."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...data.files import read_text
from ...data.yaml_files import MAX_BYTES, read_yaml
from ...errors import DiffdetError, first_line

_MAX_SETTINGS, _MAX_BASES = 100_000, 16


class Settings:
    """Values by dotted path, such as "model.backbone.depth". It remembers which were looked at."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self.values, self.source = values, source
        self._seen: set[str] = set()

    def refuse(self, path: str, wanted: str) -> DiffdetError:
        value = f"is {self.values[path]!r:.80}" if path in self.values else "is not set"
        return DiffdetError(f"in {self.source}, {path} {value}, which diffdet does not honour; it needs {wanted}")

    def take(self, path: str, default: Any) -> Any:
        """A setting of the same type as `default`."""
        self._seen.add(path)
        value = self.values.get(path, default)
        kinds = (int, float) if isinstance(default, float) else type(default)
        if not isinstance(value, kinds):
            raise self.refuse(path, f"a value like {default!r}")
        return value

    def number(self, path: str, default: Any, low: float, high: float) -> Any:
        if not low <= (value := self.take(path, default)) <= high:
            raise self.refuse(path, f"{low} to {high}")
        return value

    def divisor(self, path: str, default: int, of: int) -> int:
        if of % (value := self.number(path, default, 1, of)):
            raise self.refuse(path, f"a divisor of {of}")
        return value

    def numbers(self, path: str, default: tuple[float, ...], low: float, high: float) -> Any:
        values = self.take(path, default)
        if len(values) != len(default) or not all(isinstance(x, int | float) and low <= x <= high for x in values):
            raise self.refuse(path, f"{len(default)} numbers from {low} to {high}")
        return values

    def expect(self, prefix: str, allowed: dict[str, Any]) -> None:
        """Refuse any of these settings that is present with another value. A set lists alternatives."""
        for name, wanted in allowed.items():
            self._seen.add(path := prefix + name)
            options = list(wanted) if isinstance(wanted, set) else [wanted]
            if path in self.values and self.values[path] not in options:
                raise self.refuse(path, " or ".join(sorted(map(repr, options))))

    def ignore(self, *prefixes: str) -> None:
        """Accept any value of the settings whose paths begin so."""
        self._seen.update(path for path in self.values if path.startswith(prefixes))

    def finish(self, prefix: str, harmless: str) -> None:
        """Refuse what remains under `prefix`, unless it matches `harmless`."""
        for path in self.values:
            if path.startswith(prefix) and path not in self._seen and not re.search(harmless, path):
                raise self.refuse(path, "that setting removed")


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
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
    flat = dict(leaf for _, leaf in zip(range(_MAX_SETTINGS), leaves, strict=False))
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
    """Literals, and `dict(...)` of them. Any other expression becomes a text that no setting accepts."""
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
    """An mmengine configuration in its resolved form: one assignment per setting."""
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
    """A detectron2 configuration, laid over its `_BASE_` files."""
    values: dict[str, Any] = {}
    source = str(path)
    for _ in range(_MAX_BASES):
        tree = read_yaml(_existing(path))
        if not isinstance(tree, dict):
            raise DiffdetError(f"cannot parse {path} (it holds no settings); correct it")
        values = {**_flatten(tree, str(path)), **values}
        if (base := values.pop("_BASE_", None)) is None:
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
