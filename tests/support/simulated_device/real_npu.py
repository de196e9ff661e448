"""What `torch.npu` offers in a real torch_npu release, parsed from its wheel. Nothing in it is run."""

from __future__ import annotations

import ast
import functools
import inspect
import zipfile
from pathlib import Path

WHEELS = Path(__file__).resolve().parents[3] / ".cache" / "torch_npu"
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


class RealNpu:
    """Names are dotted paths below `torch.npu`, such as "synchronize" or "Event.record"."""

    def __init__(self, version):
        wheel = next((WHEELS / version).glob("*.whl"), None)
        assert wheel, f"torch-npu {version} is not in {WHEELS}: scripts/test.sh fetches it"
        self.version = version
        self._wheel = zipfile.ZipFile(wheel)
        self._names = self._namespace("__init__")

    def find(self, name):
        """The definition, or None if this release has none in Python."""
        first, _, member = name.partition(".")
        node = self._names.get(first)
        return _member(node, member) if node is not None and member else node

    def signature(self, name):
        """As a caller sees it: without `self` or `cls`."""
        node, is_method = self.find(name), "." in name
        if isinstance(node, ast.ClassDef):
            node, is_method = _member(node, "__new__") or _member(node, "__init__"), True
        static = "staticmethod" in map(ast.unparse, node.decorator_list)
        parameters = list(_parameters(node.args))
        return inspect.Signature(parameters[1:] if is_method and not static else parameters)

    def returns(self, name):
        """The expressions that a function returns."""
        statements = (node for node in ast.walk(self.find(name)) if isinstance(node, ast.Return))
        return [node.value for node in statements if node.value is not None]

    def source(self, module):
        return self._wheel.read(f"torch_npu/npu/{module}.py").decode()

    def has_native_string(self, text):
        """For what the extension defines and no Python source mentions."""
        return text.encode() + b"\0" in self._library

    @functools.cached_property
    def _library(self):
        return self._wheel.read("torch_npu/lib/libtorch_npu.so")

    def _namespace(self, module, starred=False):
        """A module's definitions, with those that it imports from its siblings."""
        names, exported = {}, None
        for node in ast.parse(self.source(module)).body:
            if isinstance(node, _DEFINITIONS):
                names[node.name] = node
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                exported = ast.literal_eval(node.value)
            elif module == "__init__" and isinstance(node, ast.ImportFrom) and self._is_sibling(node):
                if node.names[0].name == "*":
                    names.update(self._namespace(node.module, starred=True))
                else:
                    theirs = self._namespace(node.module)
                    names.update({one.asname or one.name: theirs.get(one.name) for one in node.names})
        if not starred:
            return names
        public = [name for name in names if name[0] != "_"] if exported is None else exported
        return {name: node for name, node in names.items() if name in public}

    def _is_sibling(self, node):
        return node.level == 1 and f"torch_npu/npu/{node.module}.py" in self._wheel.namelist()


def _member(node, name):
    return next((one for one in node.body if isinstance(one, _DEFINITIONS) and one.name == name), None)


def _parameters(arguments):
    parameter = inspect.Parameter

    def described(argument, kind, default):
        value = parameter.empty if default is None else ast.unparse(default)
        return parameter(argument.arg, kind, default=value)

    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    for argument, default in zip(arguments.args, defaults):
        yield described(argument, parameter.POSITIONAL_OR_KEYWORD, default)
    if arguments.vararg:
        yield parameter(arguments.vararg.arg, parameter.VAR_POSITIONAL)
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults):
        yield described(argument, parameter.KEYWORD_ONLY, default)
    if arguments.kwarg:
        yield parameter(arguments.kwarg.arg, parameter.VAR_KEYWORD)
