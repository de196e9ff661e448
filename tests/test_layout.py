"""The one boundary that import-linter cannot see, because it concerns attributes."""

import ast
from pathlib import Path

import mindspeed_perf

PACKAGE = Path(mindspeed_perf.__file__).parent


def test_only_the_device_layer_and_cpu_mode_name_a_backend():
    users = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node) in ("torch.cuda", "torch.npu"):
                users.add(path.relative_to(PACKAGE).parts[0])
    assert users == {"device", "cpu_mode"}


def test_every_public_name_loads():
    assert all(callable(getattr(mindspeed_perf, name)) for name in mindspeed_perf.__all__)
