"""Read untrusted YAML, with limits on its size and on the expansion of its aliases."""

from pathlib import Path
from typing import Any

import yaml

from ..errors import DiffdetError
from .files import read_text

MAX_BYTES = 4 << 20
MAX_VALUES = 500_000


def _count_values(node: yaml.Node, counted: dict[yaml.Node, int]) -> int:
    """Return how many values a node stands for once its aliases are written out. Each node is visited once."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in counted:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            children = [child for pair in node.value for child in pair]
        counted[node] = 1 + sum(_count_values(child, counted) for child in children)
    if counted[node] > MAX_VALUES:
        raise ValueError(f"it holds over {MAX_VALUES:,} values once its aliases are written out")
    return counted[node]


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    """Refuse a key with two different values, of which PyYAML would silently keep the last."""
    seen: dict[str, object] = {}
    for key, value in mapping.value:
        if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
            continue
        if seen.setdefault(key.value, value.value) != value.value:
            raise ValueError(f"line {key.start_mark.line + 1} gives {key.value} a second value")


def read_yaml(path: Path, as_text: bool = False) -> Any:
    """Return a YAML file's content. With `as_text` every value is a string, so that a class named "no" stays "no"."""
    text = read_text(path, MAX_BYTES)
    try:
        loader = yaml.BaseLoader(text) if as_text else yaml.SafeLoader(text)
        document = loader.get_single_node()
        if document is None:
            return None
        _count_values(document, {})
        return loader.construct_document(document)
    except RecursionError:
        raise DiffdetError(f"cannot parse {path} (it is nested too deeply, or within itself); correct it") from None
    # PyYAML lets Python's own errors through for a value that does not fit its type, such as the date 2024-13-45.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise DiffdetError(f"cannot parse {path} ({' '.join(str(error).split())}); correct it") from None
