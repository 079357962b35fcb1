"""Guards TRL, verl, OpenRLHF and SkyRL runs against empty, ragged and collapsed batches."""

__version__ = "0.1.0"
__all__ = ["GuardError", "findings", "install", "status", "uninstall"]

# With RLGUARD=1 every interpreter imports this module, so it loads nothing, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from rlguard.api import GuardError, findings, install, status, uninstall
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'rlguard' has no attribute {name!r}")
        from rlguard import api

        return getattr(api, name)

    def __dir__():
        return [*globals(), *__all__]
