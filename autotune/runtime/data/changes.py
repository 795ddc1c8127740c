"""Tells the script's changes to a dataset from those that our own reading makes."""

from collections.abc import Callable
from typing import Any

from autotune.runtime.data.fingerprint import Fingerprint

_OBJECTS = "objects"
_MOST_OWN_CHANGES = 4  # a first read may fill in attributes. A dataset that goes on is stateful


class Changes:
    def __init__(self) -> None:
        self._state: Fingerprint | None = None
        self._ignored: set[Any] = set()  # globals that reading changes, such as a counter
        self._undo: list[Callable[[], None]] = []
        self._own_changes = 0
        self._root: Any = None
        self._unread, self._copied = True, False
        self._differing: set[Any] = set()

    def forget(self) -> None:
        self._state = None

    def _look(self) -> Fingerprint:
        return Fingerprint(self._root, with_generators=self._copied, ignored=self._ignored)

    def look(self, root: Any, copied: bool) -> None:
        """`copied` says that workers read, so that only the script moves a generator here."""
        before = self._state if copied == self._copied else None
        self._root, self._copied, self._differing = root, copied, set()
        now = self._state = self._look()
        if before:
            self._differing = {k for k, v in now.ambient.items() if before.ambient.get(k) != v}
            if before.digest != now.digest:
                self._differing.add(_OBJECTS)

    @property
    def objects_changed(self) -> bool:
        """At the last look."""
        return _OBJECTS in self._differing

    @property
    def changed(self) -> bool:
        return bool(self._differing - self._ignored)

    def nothing_was_set(self) -> bool:
        return self._state is not None and self._state.holds()

    def since_last_batch(self) -> bool:
        """Cheap while nothing has been set."""
        if self._state is None or self._own_changes > _MOST_OWN_CHANGES or self._state.holds():
            return False
        self.look(self._root, self._copied)
        return self.changed

    def after_own_read(self) -> None:
        before = self._state
        if before is None or self._own_changes > _MOST_OWN_CHANGES:
            return
        if not self._unread and before.holds():
            return
        self._undo += before.opened()
        after = self._look()
        self._ignored |= {k for k, v in after.ambient.items() if before.ambient.get(k, v) != v}
        self._state = self._look() if self._ignored else after
        self._own_changes += 1
        self._unread = False

    def close_what_we_opened(self) -> None:
        """Forked workers would share it."""
        if self._undo:
            while self._undo:
                self._undo.pop()()
            self._state, self._own_changes = self._look(), 0
