"""Knows where TRL's preference trainers keep a pair's ids, and how DPO cuts them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rlguard.adapters.transformers import _tools
from rlguard.events import Reason
from rlguard.rules.data import identical_pair

# Chosen, rejected, and the prompt where it is kept apart. CPO's and ORPO's labels cover both model types.
LAYOUTS = (
    ("chosen_labels", "rejected_labels"),
    ("chosen_ids", "rejected_ids", "prompt_ids"),
    ("chosen_input_ids", "rejected_input_ids", "prompt_input_ids"),
    ("input_ids_chosen", "input_ids_rejected"),
)


@dataclasses.dataclass(frozen=True)
class Truncation:
    setting: str
    """It is the name under which the user sets the `limit`."""
    limit: int | None = None
    """What is cut after the dataset is built, from prompt and answer together."""
    keep_end: bool = False
    answer_limit: int | None = None
    """Up to 0.28, DPO also cuts each answer while it builds the dataset."""

    def reason(self, row: Mapping[str, Any]) -> Reason | None:
        """Return why the model would see the same tokens twice, or None if it would not."""
        import numpy as np

        columns = columns_in(row)
        if not columns:
            return None
        chosen, rejected = row[columns[0]], row[columns[1]]
        if np.array_equal(chosen, rejected):
            was_cut = len(chosen) == self.answer_limit
            return identical_pair.cut("max_completion_length", len(chosen)) if was_cut else identical_pair.DUPLICATE
        if not self.limit or len(columns) < 3:
            return None
        cut = slice(-self.limit, None) if self.keep_end else slice(max(self.limit - len(row[columns[2]]), 0))
        return identical_pair.cut(self.setting, self.limit) if np.array_equal(chosen[cut], rejected[cut]) else None


def columns_in(present: Any) -> list[str]:
    layout = next((layout for layout in LAYOUTS if layout[0] in present and layout[1] in present), ())
    return [column for column in layout if column in present]


def dpo_truncation(trainer: Any) -> Truncation:
    if hasattr(trainer, "concatenated_forward"):
        cutter = None if getattr(trainer, "is_encoder_decoder", False) else trainer.args
    else:  # the collator truncates, and a user's own may not
        cutter = trainer.data_collator if hasattr(trainer.data_collator, "truncation_mode") else None
    return Truncation(
        _tools.length_setting(trainer),
        getattr(cutter, "max_length", None),
        getattr(cutter, "truncation_mode", None) == "keep_end",
        getattr(trainer.args, "max_completion_length", None),
    )
