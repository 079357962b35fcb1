"""Every rule, by name."""

from rlguard.rules import (
    batch_stride,
    dropped_rows,
    dtype_mismatch,
    empty_batch,
    empty_dataset,
    empty_response,
    generation_failed,
    generation_order,
    identical_pair,
    malformed_batch,
    malformed_reward,
    malformed_row,
    no_loss_tokens,
    no_signal,
    non_finite_reward,
    ragged_column,
    resampling,
    tied_group,
    zero_steps,
)
from rlguard.rules.base import Rule

RULES: dict[str, Rule] = {
    rule.name: rule
    for rule in (
        empty_batch.RULE,
        malformed_batch.RULE,
        dtype_mismatch.RULE,
        ragged_column.RULE,
        batch_stride.RULE,
        identical_pair.RULE,
        dropped_rows.RULE,
        empty_dataset.RULE,
        zero_steps.RULE,
        malformed_row.RULE,
        no_loss_tokens.RULE,
        generation_failed.RULE,
        generation_order.RULE,
        empty_response.RULE,
        non_finite_reward.RULE,
        malformed_reward.RULE,
        tied_group.RULE,
        no_signal.RULE,
        resampling.RULE,
    )
}
