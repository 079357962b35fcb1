"""Reads the transfer queue, in which V1 keeps a step's rows. Each stage fetches only the columns that it needs."""

from typing import Any

from rlguard.core import signals
from rlguard.patch.targets import Target
from rlguard.rules.repairs import Edits, set_item

RUN_SAMPLE = Target("verl.experimental.agent_loop.agent_loop:AgentLoopWorker._run_agent_loop", "0.7.1")
BUFFER = "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer"


class _Columns:
    """Those of some rows, as a mapping that a repair can edit."""

    def __init__(self, batch: Any, keys: list[str] | None = None) -> None:
        self._rows = {"keys": keys or batch.keys, "partition_id": batch.partition_id}

    def fetch(self, *names: str) -> Any:
        import transfer_queue

        return transfer_queue.kv_batch_get(**self._rows, select_fields=list(names))

    def __contains__(self, name: str) -> bool:
        return name in self.fetch("uid", name)

    def __getitem__(self, name: str) -> Any:
        return self.fetch(name)[name]

    def __setitem__(self, name: str, column: Any) -> None:
        import transfer_queue
        from tensordict import TensorDict

        transfer_queue.kv_batch_put(**self._rows, fields=TensorDict({name: column}, batch_size=len(self._rows["keys"])))


def extra_infos(batch: Any) -> dict[str, Any]:
    with signals.suppress(Exception):  # a dataset of the user's need not have the column
        found = _Columns(batch).fetch("uid", "extra_info")
        return dict(zip(found.pop("uid").tolist(), found.pop("extra_info").tolist(), strict=True))
    return {}


def cells(batch: Any, name: str, keys: list[str] | None = None) -> list[Any] | None:
    """Return one column, in the order of these keys or of all the batch's."""
    with signals.suppress(Exception):  # an agent loop of the user's need not fill it
        column = _Columns(batch, keys).fetch(name).pop(name)
        return [row.tolist() for row in column.unbind()] if getattr(column, "is_nested", False) else column.tolist()
    return None


def finite_rewards(batch: Any) -> Edits:
    """The step's metrics are made from the queue, and not from the batch that was repaired."""
    import torch

    columns = _Columns(batch)

    def finite(name: str) -> Any:
        rows = [row.nan_to_num(0.0, 0.0, 0.0) for row in columns[name].unbind()]
        return torch.nested.as_nested_tensor(rows, layout=torch.jagged)

    return [set_item(columns, name, finite(name)) for name in ("rm_scores", "token_level_rewards") if name in columns]
