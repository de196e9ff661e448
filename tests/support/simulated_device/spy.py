"""Notes what is asked of a simulated device's API, and of the objects that it hands out."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace

from .streams import Event, Stream

_RESULT_NAMES = {Event: "Event", Stream: "Stream", SimpleNamespace: "properties", dict: "stats"}


@dataclass
class Uses:
    #: Dotted names that were looked up, whether or not they exist.
    names: set = field(default_factory=set)
    #: (name, number of positional arguments, keywords)
    calls: set = field(default_factory=set)
    #: Dotted keys of the memory statistics.
    keys: set = field(default_factory=set)


class Spy:
    def __init__(self, target, uses, path=""):
        self._target, self._uses, self._path = target, uses, path

    def __getattr__(self, name):
        path = f"{self._path}.{name}".lstrip(".")
        if not name.startswith("__"):
            self._uses.names.add(path)
        value = getattr(self._target, name)
        return Spy(value, self._uses, path) if callable(value) or isinstance(value, ModuleType) else value

    def __call__(self, *args, **kwargs):
        self._uses.calls.add((self._path, len(args), tuple(kwargs)))
        result = self._target(*map(_bare, args), **{name: _bare(value) for name, value in kwargs.items()})
        name = next((name for kind, name in _RESULT_NAMES.items() if isinstance(result, kind)), None)
        return result if name is None else Spy(result, self._uses, name)

    def __getitem__(self, key):
        path, value = f"{self._path}.{key}", self._target[key]
        if isinstance(value, dict):
            return Spy(value, self._uses, path)
        self._uses.keys.add(path.partition(".")[2])
        return value

    def __bool__(self):
        return bool(self._target)

    def __hash__(self):
        self._uses.names.add(f"{self._path}.__hash__")
        return hash(self._target)

    def __repr__(self):
        self._uses.names.add(f"{self._path}.__repr__")
        return repr(self._target)


def _bare(value):
    return value._target if isinstance(value, Spy) else value
