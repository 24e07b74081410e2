"""Calls back once a module is imported, without importing it."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from glowplug_plugin import safe_hooks


class ImportWatch:
    """A finder that finds nothing itself. Python asks it only for modules that are not imported yet."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[ModuleType], object]]] = {}

    def when_imported(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        """The callback runs before the import returns, and so before the importer can use the module."""
        if module := sys.modules.get(name):
            safe_hooks.attempt(f"{name} hook", callback, module)
            return
        self._waiting.setdefault(name, []).append(callback)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return (
            safe_hooks.attempt("import hook", self._find, name, path, target)
            if name in self._waiting
            else None
        )

    def _find(self, name: str, path: Any, target: Any) -> Any:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                safe_hooks.after(spec.loader, "exec_module", self._imported)
                return spec
        return None

    def _imported(self, module: ModuleType) -> None:
        for callback in self._waiting.pop(module.__name__, ()):
            safe_hooks.attempt(f"{module.__name__} hook", callback, module)
