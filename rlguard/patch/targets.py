"""Names a function of a framework."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    path: str
    """module:function or module:Class.method"""
    since: str | None = "0"
    """From this release on, a missing target is a warning. None: only some releases have it.

    It never decides whether to attach.
    """
    framework: str = ""
    """The package that the guard serves, where the target lives in another."""
    remote: bool = False
    """The class may have been decorated with `@ray.remote`."""

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]

    @property
    def attribute(self) -> str:
        return self.path.partition(":")[2]

    @property
    def class_name(self) -> str:
        return self.attribute.rpartition(".")[0]

    @property
    def function_name(self) -> str:
        return self.attribute.rpartition(".")[2]

    @property
    def package(self) -> str:
        return self.framework or self.module.partition(".")[0]
