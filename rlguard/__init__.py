"""Guards RL and fine-tuning runs against bad data, tokens, rewards and steps."""

__all__ = [
    "Fault",
    "GuardError",
    "Rollouts",
    "Run",
    "Setup",
    "Step",
    "Tokens",
    "findings",
    "install",
    "rule",
    "status",
    "uninstall",
]

# With RLGUARD=1 every interpreter imports this module, so it loads nothing, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from rlguard._version import __version__ as __version__
    from rlguard.api import (
        Fault,
        GuardError,
        Rollouts,
        Run,
        Setup,
        Step,
        Tokens,
        findings,
        install,
        rule,
        status,
        uninstall,
    )
else:

    def __getattr__(name):
        if name == "__version__":
            from rlguard._version import __version__

            return __version__
        if name not in __all__:
            raise AttributeError(f"module 'rlguard' has no attribute {name!r}")
        from rlguard import api

        return getattr(api, name)

    def __dir__():
        return [*globals(), *__all__, "__version__"]
