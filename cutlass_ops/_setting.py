"""A setting of the whole process, which `with` blocks on several threads change for a while."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Value = TypeVar("Value")
# One for all, since applying one setting can read another.
_lock = threading.RLock()


@dataclass(eq=False)
class Change(Generic[Value]):
    value: Value
    thread: int = field(default_factory=threading.get_ident)
    is_block: bool = False
    """Whether a `with` block is open on it, and will take it back."""


class Setting(Generic[Value]):
    """The latest change holds. While blocks on other threads want other values, the safest does."""

    def __init__(
        self, default: Value, apply: Callable[[Value], None], safest: Callable[..., Value]
    ) -> None:
        self._changes, self._apply, self._safest = [Change(default, thread=0)], apply, safest
        self.value = default

    def change(self, value: Value) -> Change[Value]:
        with _lock:
            # What this thread's last change hid can never hold again, unless that is a block.
            own = [old for old in self._changes if old.thread == threading.get_ident()][-2:]
            if len(own) == 2 and not any(old.is_block for old in own):
                self._changes.remove(own[0])
            self._changes.append(change := Change(value))
            self.refresh()
        return change

    def take_back(self, change: Change[Value]) -> None:
        """With the changes that its thread made inside the block, but for blocks still open."""
        with _lock:
            if change in self._changes:
                place = self._changes.index(change)
                later = self._changes[place + 1 :]
                kept = [own for own in later if own.is_block or own.thread != change.thread]
                self._changes[place:] = kept
                self.refresh()

    def refresh(self) -> None:
        with _lock:
            latest = {own.thread: own.value for own in self._changes}
            wanted = [latest[own.thread] for own in self._changes if own.is_block]
            self.value = self._safest([self._changes[-1].value, *wanted])
            self._apply(self.value)


class Changes:
    """They hold at once. As a `with` block, they are taken back when it ends."""

    def __init__(self, *values: tuple[Setting[Value], Value]) -> None:
        self._made = [(setting, setting.change(value)) for setting, value in values]

    def __enter__(self) -> None:
        for setting, change in self._made:
            change.is_block = True
            setting.refresh()

    def __exit__(self, *error: object) -> None:
        for setting, change in self._made:
            setting.take_back(change)
