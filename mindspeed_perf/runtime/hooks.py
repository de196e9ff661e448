"""The patch engine: replace one attribute and its aliases, notice displacement, and undo."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, Iterable, Iterator, Sequence

from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.stacks.hook_targets import Target

# functools.wraps copies it, so a wrapper that someone has put around ours carries it too.
_MARK = "_mindspeed_perf_wrap"
# Three quarters of a job's modules. They import nothing that we hook in other packages.
_LARGE_LIBRARIES = ("torch.", "sympy.", "mpmath.", "networkx.", "numpy.")


class Hook:
    """`wrap` takes the original and returns its replacement, which must tolerate being applied twice."""

    def __init__(
        self,
        target: Target,
        owners: Sequence[Guard],
        wrap: Callable[[Any], Any],
        *,
        late: bool = False,
        repatched: bool = False,
        put_back: bool = True,
    ) -> None:
        #: It goes in if any of these is on.
        self.owners = owners
        #: It waits for the first timer lookup, by which time MindSpeed has replaced what it replaces.
        self.late = late
        #: MindSpeed may replace its target again at any time.
        self.repatched = repatched or late
        self.label = f"{target.module}.{target.path}"
        self._module = target.module
        self._class, _, self._attribute = target.path.rpartition(".")
        self._wrap = wrap
        self._put_back = put_back
        self._replacements: list[tuple[Any, Any]] = []
        self._seen = False

    @property
    def in_place(self) -> bool:
        return bool(getattr(self._current(), _MARK, None) == self._wrap)

    @property
    def displaced(self) -> bool:
        return self._seen and not self.in_place

    def install(self) -> None:
        original = self._current()
        if original is None or (self._seen and not self._put_back):
            return
        if self.in_place:
            self._seen = True
            return
        if self._seen:
            for owner in self.owners:
                owner.count("hooks_put_back")
        replacement = self._wrap(original)
        setattr(replacement, _MARK, self._wrap)
        # A class written in C++ stores its method in a descriptor, without which it would get no `self`.
        stored = vars(self._namespace()).get(self._attribute, original) if self._class else original
        self._swap(original, replacement)
        self._replacements.append((stored, replacement))
        self._seen = True

    def remove(self) -> None:
        """By identity: where someone has wrapped our wrapper, it stays, and passes calls through."""
        while self._replacements:
            original, replacement = self._replacements.pop()
            self._swap(replacement, original)
        self._seen = False

    def _namespace(self) -> Any:
        module = sys.modules.get(self._module)
        return _attributes(module).get(self._class) if self._class else module

    def _current(self) -> Any:
        namespace = self._namespace()
        if self._class and namespace is not None:
            return getattr(namespace, self._attribute, None)
        return _attributes(namespace).get(self._attribute)

    def _swap(self, old: Any, new: Any) -> None:
        if self._class:
            if self._current() is old:
                owner = self._namespace()
                static = isinstance(vars(owner).get(self._attribute), staticmethod)
                static &= not isinstance(new, staticmethod)
                setattr(owner, self._attribute, staticmethod(new) if static else new)
            return
        # From-imports made copies, some under other names.
        unrelated = tuple(name for name in _LARGE_LIBRARIES if not f"{self._module}.".startswith(name))
        for module_name, module in sys.modules.copy().items():
            if module_name.startswith(unrelated):
                continue
            attributes = _attributes(module)
            if id(old) in map(id, attributes.values()):
                attributes.update({name: new for name, value in list(attributes.items()) if value is old})


def hooks_at(
    targets: Iterable[Target], owners: Sequence[Guard], wrap: Callable[[Any], Any], **options: bool
) -> list[Hook]:
    return [Hook(target, owners, wrap, **options) for target in targets]


class HookSet:
    """A session's hooks. An error in one turns off its owners."""

    def __init__(self) -> None:
        self._hooks: list[Hook] = []
        self._is_late = False

    def add(self, hooks: Iterable[Hook]) -> None:
        self._hooks += hooks

    def of(self, owner: Guard) -> list[Hook]:
        return [hook for hook in self._hooks if owner in hook.owners]

    def any_displaced(self) -> bool:
        return any(hook.displaced for hook in self._hooks)

    def install(self, late: bool) -> None:
        self._is_late |= late
        for hook in self._hooks:
            if (late or not hook.late) and any(owner.active for owner in hook.owners):
                _guarded(hook, hook.install)

    @contextlib.contextmanager
    def stepping_aside(self) -> Iterator[None]:
        for hook in self._hooks:
            if hook.repatched:
                _guarded(hook, hook.remove)
        try:
            yield
        finally:
            self.install(late=self._is_late)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _guarded(hook: Hook, action: Callable[[], None]) -> None:
    try:
        action()
    except Exception as error:
        for owner in hook.owners:
            if owner.active:
                owner.fail(error)


def _attributes(module: Any) -> dict[str, Any]:
    """Without waking a lazy module, as getattr and vars would."""
    try:
        attributes = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}
