"""The rules of the layout that import-linter does not hold."""

import ast
from pathlib import Path

import graphlib
import pytest

import mindspeed_perf

PACKAGE = Path(mindspeed_perf.__file__).parent


def test_only_the_device_layer_and_cpu_mode_name_a_backend():
    users = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node) in ("torch.cuda", "torch.npu"):
                users.add("device" if path.parent.name == "device" else path.relative_to(PACKAGE).parts[0])
    assert users == {"device", "cpu_mode"}


def test_every_public_name_loads():
    assert all(callable(getattr(mindspeed_perf, name)) for name in mindspeed_perf.__all__)


def test_only_the_entry_points_lie_loose():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__", "patch", "microbatches"}


def test_no_modules_import_each_other_in_a_circle():
    graph = pytest.importorskip("grimp").build_graph("mindspeed_perf", cache_dir=None)
    # The package's own names are loaded lazily, and its imports are for type checkers.
    modules = graph.modules - {"mindspeed_perf"}
    graphlib.TopologicalSorter(
        {one: graph.find_modules_directly_imported_by(one) for one in modules}
    ).prepare()
