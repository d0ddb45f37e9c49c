"""Folders import each other only in the directions that docs/architecture.md gives."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ALLOWED = {
    "diagnostics": "benchmarks engine data geometry plugins",
    "benchmarks": "calibration engine data geometry models plugins export",
    "calibration": "engine data geometry",
    "export": "models engine data geometry plugins",
    "training": "benchmarks engine models data geometry",
    "models": "plugins data geometry",
    "engine": "plugins data geometry models",
    "plugins": "data",
    "data": "geometry",
    "geometry": "",
}
WITH_TORCH = {"engine/backends/torch.py", "engine/bundle/unexported.py", "engine/cuda/torch_device.py"}
WITH_TORCH |= {f"benchmarks/{name}.py" for name in ("jobs", "kernels", "peers")}
"""Outside the folders that need PyTorch, only these import it or `models` at their top, and they are loaded lazily."""


def imported(nodes, depth):
    """The folders and the packages that these statements import, in a file `depth` folders deep."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name.partition(".")[0], False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level in (0, depth + 1):
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from ((name.partition(".")[0], node.level > 0) for name in names)


@pytest.mark.parametrize("folder", ALLOWED)
def test_import_directions(folder):
    paths = [path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.py")]
    assert paths
    for path in paths:
        tree, depth = ast.parse((ROOT / path).read_text()), len(path.parts) - 1
        everywhere = set(imported(ast.walk(tree), depth))
        assert {name for name, ours in everywhere if ours} <= {*ALLOWED[folder].split(), "errors", "__version__"}, path
        assert ("diffdet", False) not in everywhere, path
        if folder not in ("models", "training", "export") and path.as_posix() not in WITH_TORCH:
            assert not {"torch", "models"} & {name for name, _ in imported(tree.body, depth)}, path
