"""docs/architecture.md is true: what it names exists, its walk is what runs, and its table of imports is enforced."""

import ast
import re
import sys
import threading
from pathlib import Path

import pytest
from diffdet.data.drawing import write_picture
from diffdet.data.simulation import radar_scene
from test_layout import ALLOWED

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "architecture.md").read_text()
REFERENCE = re.compile(r"`([\w./-]*(?:/[\w.-]*|\.py))(?::([\w.]+))?`")
"""A file or folder in backticks, perhaps with a name that the file defines: `engine/tiling.py:TileRunner.run`."""


def section(heading):
    return PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def definitions(scope):
    """Return the functions, classes and variables that a module or class defines, by name."""
    nodes = {}
    for node in scope.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            nodes[node.name] = node
        elif isinstance(node, ast.Assign):
            nodes.update({ast.unparse(target): node for target in node.targets})
        elif isinstance(node, ast.AnnAssign):
            nodes[ast.unparse(node.target)] = node
    return nodes


def definition(path, dotted_name):
    node = ast.parse((ROOT / path).read_text())
    for name in dotted_name.split("."):
        assert name in definitions(node), f"{path} does not define {dotted_name}"
        node = definitions(node)[name]
    return node


@pytest.mark.parametrize(("path", "name"), sorted(set(REFERENCE.findall(PAGE))))
def test_each_file_and_function_that_it_names_exists(path, name):
    assert (ROOT / path).exists()
    if name:
        assert definition(path, name)


def test_a_detection_calls_each_function_of_the_walk(cli, tmp_path):
    write_picture(tmp_path / "image.png", radar_scene(128, 128)[0])
    called = set()

    def record(frame, event, _):
        if event == "call":
            called.add(frame.f_code)

    threading.setprofile(record)
    sys.setprofile(record)
    try:
        code, _, err = cli("detect", tmp_path / "image.png", "--backend", "onnxruntime", "--out", tmp_path / "results")
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert code == 0, err

    # Code is told apart by its file's last name and its first line, since the package may be installed elsewhere.
    starts = {(Path(code.co_filename).name, code.co_firstlineno, code.co_name) for code in called}
    walk = REFERENCE.findall(section("One image on a CPU"))
    assert len(walk) > 20
    for path, name in walk:
        function = definition(path, name)
        first_line = min(node.lineno for node in (function, *function.decorator_list))
        assert (Path(path).name, first_line, function.name) in starts, f"{path}:{name} was not called"


def test_the_table_of_imports_is_the_one_that_is_enforced():
    rows = re.findall(r"^\| `(\w+)/` \|.*\|(.*)\|$", section("Layout"), re.M)
    documented = {folder: set(re.findall(r"`(\w+)`", imports)) for folder, imports in rows}
    assert documented == {folder: set(imports.split()) for folder, imports in ALLOWED.items()}
