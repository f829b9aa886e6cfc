"""Imports some of the rules as soon as the module that they teach has been imported."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(trigger: str, *followers: str) -> None:
    """The followers are modules of this package."""

    def follow() -> None:
        for name in followers:
            importlib.import_module(f".{name}", __package__)

    if trigger in sys.modules:
        follow()
    else:
        sys.meta_path.insert(0, _Watcher(trigger, follow))


class _Watcher(importlib.abc.MetaPathFinder):
    """Lets the usual finders find the trigger, and adds a step to their loader."""

    def __init__(self, trigger: str, follow: Callable[[], None]) -> None:
        self._trigger, self._follow = trigger, follow
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._trigger or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_follow(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._trigger:
                self._follow()

        loader.exec_module = execute_then_follow
        return spec
