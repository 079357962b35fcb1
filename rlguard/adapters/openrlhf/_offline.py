"""Names OpenRLHF's offline trainers, and reads the tuples that their loaders give."""

from typing import Any

from rlguard.adapters.torch._first_batches import is_ids, unpadded
from rlguard.events import Teaching
from rlguard.patch import releases
from rlguard.patch.targets import Target

_PAIRS = ("RewardModelTrainer", "DPOTrainer")


def trainers(method: str) -> list[Target]:
    lasting = ("rm_trainer:RewardModelTrainer", "dpo_trainer:DPOTrainer", "sft_trainer:SFTTrainer")
    removed = ("kto_trainer:KTOTrainer", "kd_trainer:KDTrainer", "prm_trainer:ProcessRewardModelTrainer")
    return [
        *(Target(f"openrlhf.trainer.{each}.{method}") for each in lasting),
        *(Target(f"openrlhf.trainer.{each}.{method}", through="0.8.11") for each in removed),
    ]


FIT = trainers("fit")


def ids_in(trainer_class: str, batch: Any) -> list[Any]:
    if not isinstance(batch, (list, tuple)):
        return []
    return [each for each in (batch[:3:2] if trainer_class in _PAIRS else batch[:1]) if hasattr(each, "squeeze")]


def read(trainer_class: str, trainer: Any, batch: Any) -> dict[str, Any]:
    """Return the ids, the loss mask and what they teach. Empty for a batch of another form."""
    if not isinstance(batch, (list, tuple)) or len(batch) < (5 if trainer_class in _PAIRS else 3):
        return {}
    sides = [(_rows(batch[at]), _rows(batch[at + 1])) for at in ((0, 2) if trainer_class in _PAIRS else (0,))]
    if not all(is_ids(ids) for ids, _ in sides):
        return {}
    by_side = [unpadded(*side) for side in sides]
    masks: list[list[bool]] | None = None
    teaches: Teaching = "other"
    if trainer_class in ("SFTTrainer", "KDTrainer"):
        # OpenRLHF marks the place that predicts a token.
        masks = [[False, *map(bool, mask)][: len(mask)] for mask in unpadded(_rows(batch[2]), sides[0][1])]
        teaches = "text" if trainer.pretrain_mode else "answers"
    elif trainer_class in ("DPOTrainer", "KTOTrainer"):
        rows = [pair for side in by_side for pair in zip(side, batch[-1], strict=False)]
        masks, teaches = [[at >= prompt for at in range(len(ids))] for ids, prompt in rows], "preferences"
    return {"ids": [row for side in by_side for row in side], "loss_mask": masks, "teaches": teaches}


def _rows(tensor: Any) -> Any:
    return tensor.squeeze(1) if getattr(tensor, "ndim", 0) == 3 else tensor


RANKS_BY_METRIC = "0.9.10"
"""From this release on, rotation asks for each checkpoint's metric. Before, only a folder's age counts."""


def can_spare() -> bool:
    return releases.is_at_least("openrlhf", RANKS_BY_METRIC)
