"""The patch engine: replace one attribute and its aliases, notice displacement, and undo."""

from __future__ import annotations

import sys
from typing import Any, Callable

from mindspeed_perf.features import Feature

# functools.wraps copies it, so a wrapper that someone has put around ours carries it too.
_MARK = "_mindspeed_perf_wrap"


class Hook:
    """`wrap` takes the original and returns its replacement, which must tolerate being applied twice."""

    def __init__(
        self,
        features: tuple[Feature, ...],
        module: str,
        path: str,
        wrap: Callable[[Any], Any],
        *,
        late: bool = False,
        put_back: bool = True,
    ) -> None:
        self.features = features
        self.late = late
        self.label = f"{module}.{path}"
        self._module = module
        self._owner, _, self._attribute = path.rpartition(".")
        self._wrap = wrap
        self._put_back = put_back
        self._replacements: list[tuple[Any, Any]] = []
        self._seen = False

    @property
    def in_place(self) -> bool:
        return getattr(self._current(), _MARK, None) is self._wrap

    @property
    def displaced(self) -> bool:
        return self._seen and not self.in_place

    def install(self) -> bool:
        """Returns whether anything changed."""
        original = self._current()
        if original is None or (self._seen and not self._put_back):
            return False
        if self.in_place:
            self._seen = True
            return False
        if self._seen:
            for feature in self.features:
                feature.count("hooks_put_back")
        replacement = self._wrap(original)
        setattr(replacement, _MARK, self._wrap)
        self._swap(original, replacement)
        self._replacements.append((original, replacement))
        self._seen = True
        return True

    def remove(self) -> None:
        """By identity: where someone has wrapped our wrapper, it stays, and passes calls through."""
        while self._replacements:
            original, replacement = self._replacements.pop()
            self._swap(replacement, original)
        self._seen = False

    def _namespace(self) -> Any:
        module = sys.modules.get(self._module)
        return _attributes(module).get(self._owner) if self._owner else module

    def _current(self) -> Any:
        namespace = self._namespace()
        if self._owner and namespace is not None:
            return getattr(namespace, self._attribute, None)
        return _attributes(namespace).get(self._attribute)

    def _swap(self, old: Any, new: Any) -> None:
        if self._owner:
            if self._current() is old:
                owner = self._namespace()
                static = isinstance(vars(owner).get(self._attribute), staticmethod)
                setattr(owner, self._attribute, staticmethod(new) if static else new)
            return
        # From-imports made copies, some under other names.
        for module in list(sys.modules.values()):
            attributes = _attributes(module)
            if id(old) in map(id, attributes.values()):
                attributes.update({name: new for name, value in list(attributes.items()) if value is old})


def _attributes(module: Any) -> dict[str, Any]:
    """Without waking a lazy module, as getattr and vars would."""
    try:
        attributes = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}
