"""This is the one way to do a thing only once, such as saying it. It is loaded at interpreter start."""


class Once:
    """It remembers which things have come up."""

    def __init__(self) -> None:
        self._seen: dict[object, object] = {}

    def is_new(self, thing: object) -> bool:
        """Return True the first time that anyone asks about this thing, from whichever thread."""
        if thing in self._seen:
            return False
        asker = object()
        return self._seen.setdefault(thing, asker) is asker

    def forget(self) -> None:
        self._seen.clear()


IN_THIS_PROCESS = Once()
