"""Names a function of a package, and the releases that are known to have it."""

from dataclasses import dataclass

from rlguard.patch import releases


@dataclass(frozen=True)
class Target:
    """The releases never decide whether to attach. They decide whether a target that is missing is a failure."""

    path: str
    """It has the form module:function or module:Class.method."""
    since: str = "0"
    through: str | None = None
    """This is the last release that is known to have it, if a later one has removed it."""
    framework: str = ""
    """The package that the guard serves, where the target lives in another."""
    remote: bool = False
    """Its class may stand behind a decorator that sends it to other processes, and the guard is proved there."""
    replaceable: bool = False
    """Others put a function of their own in its place, or in a mixin. That one is guarded when a run begins."""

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
    def home(self) -> str:
        """The package in which it lives, and whose releases count."""
        return self.module.partition(".")[0]

    @property
    def package(self) -> str:
        return self.framework or self.home

    @property
    def is_expected(self) -> bool:
        """Whether the installed release should have it."""
        return releases.is_at_least(self.home, self.since) and releases.is_at_most(self.home, self.through)
