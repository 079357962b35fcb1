"""Notes from a Ray worker to the other processes of its job. They lie in Ray's own store, and go with the cluster."""

import json
import sys
import time
import uuid
from typing import Any

_NAMESPACE = "rlguard"


def post(topic: str, note: Any) -> None:
    if store := _store():
        store._internal_kv_put(
            f"{_prefix(topic)}{time.time_ns()}-{uuid.uuid4()}", json.dumps(note), namespace=_NAMESPACE
        )


def collect(topic: str) -> list[Any]:
    """Takes the notes out, the oldest first."""
    notes = []
    if store := _store():
        for key in sorted(store._internal_kv_list(_prefix(topic), namespace=_NAMESPACE)):
            if (note := store._internal_kv_get(key, namespace=_NAMESPACE)) is not None:
                notes.append(json.loads(note))
            store._internal_kv_del(key, namespace=_NAMESPACE)
    return notes


class RayBoard:
    """A rule may see a fault in the trainer's process, and another its effect in a worker."""

    def put(self, topic: str, note: object) -> None:
        if store := _store():
            store._internal_kv_put(_prefix(topic), json.dumps(note), overwrite=True, namespace=_NAMESPACE)

    def get(self, topic: str) -> Any:
        store = _store()
        return json.loads(store._internal_kv_get(_prefix(topic), namespace=_NAMESPACE) or "null") if store else None

    def under(self, prefix: str) -> list[Any]:
        keys = store._internal_kv_list(_prefix(prefix), namespace=_NAMESPACE) if (store := _store()) else ()
        return [json.loads(store._internal_kv_get(key, namespace=_NAMESPACE)) for key in keys]


def _store() -> Any:
    store = sys.modules.get("ray.experimental.internal_kv")
    return store if store and store._internal_kv_initialized() else None


def _prefix(topic: str) -> str:
    return f"{sys.modules['ray'].get_runtime_context().get_job_id()}/{topic}/"
