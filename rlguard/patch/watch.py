"""Calls back around every import or reload of chosen modules, and imports none itself."""

import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportWatch:
    """A meta path finder that lets the others find the module, then wraps their loader."""

    def __init__(
        self, names: set[str], before: "Callable[[str], None]", after: "Callable[[ModuleType, str], None]"
    ) -> None:
        self.names = names
        self.before = before
        self.after = after
        self._searching: set[tuple[int, str]] = set()
        self._unfinished: set[str] = set()
        self._absent: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if self._unfinished:
            self.catch_up()
        if name not in self.names:
            return None
        # transformers asks in every step whether DeepSpeed is installed, and a search that fails is made twice.
        if name in self._absent and sys._getframe(2).f_globals.get("__name__") == "importlib.util":
            return None
        search = (get_ident(), name)
        if search in self._searching:  # another delegating finder, such as wrapt's, is asking back
            return None
        self._searching.add(search)
        try:
            finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(search)
        if spec is None:
            self._absent.add(name)
        elif hasattr(spec.loader, "exec_module"):
            spec.loader = _WatchedLoader(spec, self)  # type: ignore[assignment]
        else:  # a namespace package runs no code
            contained(self.before, name)
        return spec

    def defer_if_unfinished(self, name: str) -> bool:
        """A module that was in mid-import before it was watched gets its callback at a later import."""
        unfinished = _is_importing(name)
        (self._unfinished.add if unfinished else self._unfinished.discard)(name)
        return unfinished

    def catch_up(self) -> None:
        for name in [name for name in self._unfinished.copy() if not _is_importing(name)]:
            self.finished(sys.modules.get(name), name)

    def finished(self, module: "ModuleType | None", name: str) -> None:
        self._unfinished.discard(name)
        if module is not None:
            contained(self.after, module, name)


class _WatchedLoader:
    def __init__(self, spec: "ModuleSpec", watch: ImportWatch) -> None:
        self._name = spec.name
        self._loader: Any = spec.loader
        self._watch = watch

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = module.__loader__ = self._loader
        contained(self._watch.before, self._name)
        self._loader.exec_module(module)
        self._watch.finished(module, self._name)


def _is_importing(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False) is True


def contained(callback: "Callable[..., None]", *args: object) -> None:
    try:
        callback(*args)
    except Exception as error:
        from rlguard.core import signals
        from rlguard.output import log

        signals.pass_on(error)
        log.notice(f"{args[-1]} runs unguarded: {log.describe_bug(error)}")
