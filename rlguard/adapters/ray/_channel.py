"""Carries notes between a job's processes on Ray. They lie in Ray's own store, and go with the cluster."""

import json
import sys
from typing import Any

from rlguard.adapters.torch._channel import TorchChannel

_NAMESPACE = "rlguard"


class RayChannel(TorchChannel):
    """A worker's ranks still meet over torch's store, and so do the notes of a job that runs without Ray."""

    spans_roles = True

    def reaches_workers(self) -> bool:
        return _store() is not None

    def job(self) -> str:
        return _key("") if _store() else super().job()

    def post(self, topic: str, note: object) -> None:
        if store := _store():
            store._internal_kv_put(_key(topic), json.dumps(note), overwrite=True, namespace=_NAMESPACE)
        else:
            super().post(topic, note)

    def read(self, topic: str) -> Any:
        store = _store()
        note = store._internal_kv_get(_key(topic), namespace=_NAMESPACE) if store else None
        return super().read(topic) if note is None else json.loads(note)

    def read_all(self, folder: str) -> dict[str, Any]:
        if (store := _store()) is None:
            return super().read_all(folder)
        keys = store._internal_kv_list(_key(f"{folder}/"), namespace=_NAMESPACE)
        return {(topic := key.decode().partition("/")[2]): self.read(topic) for key in keys}

    def remove(self, topic: str) -> None:
        if store := _store():
            store._internal_kv_del(_key(topic), namespace=_NAMESPACE)
        else:
            super().remove(topic)

    def is_first_in_the_job(self, about: str, rank_0_first: bool = True) -> bool:
        if (store := _store()) is None:
            return super().is_first_in_the_job(about, rank_0_first)
        was_there = store._internal_kv_put(_key(f"said {about}"), "", overwrite=False, namespace=_NAMESPACE)
        return not was_there

    def carry_over(self, said: list[str]) -> None:
        """Pass on what this process had noted and said before it joined the cluster."""
        for topic, note in self._notes.copy().items() if _store() else ():
            self.post(topic, note)
        for text in said if _store() else ():
            self.is_first_in_the_job(text)


CHANNEL = RayChannel()


def _store() -> Any:
    store = sys.modules.get("ray.experimental.internal_kv")
    return store if store and store._internal_kv_initialized() else None


def _key(topic: str) -> str:
    return f"{sys.modules['ray'].get_runtime_context().get_job_id()}/{topic}"
