import math
from collections.abc import Iterator, Sequence

from rlguard.events import EarlyRollouts
from rlguard.rules.base import Chain, Fault, Rule, Symptom, Withdrawn, counted, quoted
from rlguard.rules.repairs import Remedy, Request
from rlguard.rules.rewards import groups
from rlguard.rules.rewards.streak import Streak

PATIENCE = 5
OUTAGE = 50
"""Steps. A judge that has worked before may be down for a while, and the run recovers by itself."""
_OVERFLOWED = 1e30
"""torch.nan_to_num makes an infinite advantage the largest float, which ruins the weights as surely."""

RULE = Rule("non-finite-reward", "fix", "rewards", "A reward is NaN or infinite")


class History(Streak):
    has_left_all_out: bool | None = None
    """Whether no batch of training has had a usable group. None before the first."""
    has_resumed = False


@RULE.on(EarlyRollouts, remembers=History, needs=["rewards", "groups"])
def check(rollouts: EarlyRollouts, streak: History) -> Iterator[Fault | Withdrawn]:
    if rollouts.training and (before := streak.has_left_all_out) is not False:
        streak.has_resumed |= before is None and (rollouts.step or 0) > 1
        streak.has_left_all_out = not groups.usable(rollouts)
        if before and not streak.has_left_all_out:
            yield Withdrawn(Symptom.NO_GRADIENT)
    if rollouts.kl_terms:
        yield from _diverged(rollouts, rollouts.kl_terms)
    if math.isfinite(sum(rollouts.rewards)):
        if rollouts.training:
            streak.observe(False, rollouts.step)
        return
    bad, usable = groups.non_finite_rows(rollouts), groups.usable(rollouts)
    spoiled_ids = {rollouts.groups[row] for row in bad}
    spoiled = [row for row, group in enumerate(rollouts.groups) if group in spoiled_ids]
    coped = _own_code_copes(rollouts, spoiled or range(len(rollouts.rewards)))
    source = _source(rollouts, bad)
    if rollouts.training:
        steps = streak.observe(not (usable or coped or rollouts.other_signal), rollouts.step)
        hopeless = steps >= OUTAGE or (streak.has_left_all_out and not streak.has_resumed)
        if steps >= PATIENCE:
            yield Fault(
                RULE,
                what=f"{steps} {'batches' if rollouts.step is None else 'steps'} in a row had no usable reward",
                cause=f"{source} returned {'an infinity or NaN' if bad else 'None or NaN'} in every group",
                fix=f"return a finite number from {source}, and check any service that it calls",
                default="raise" if hopeless else "warn",
                variant="nothing usable",
            )
    if bad and not coped:
        remedy = _remedy(rollouts, spoiled)
        done = f"gave {counted(len(spoiled_ids), 'group')} ({counted(len(spoiled), 'row')}) no advantage"
        yield Fault(
            RULE,
            what=f"{len(bad)} of {len(rollouts.rewards)} rewards are not finite",
            rows=bad,
            cause=f"{source} returned an infinity or NaN",
            fix=f"return a finite number from {source}",
            repair=Request(remedy, spoiled, done) if remedy else None,
            variant=source,
            chain=Chain(
                explains=[Symptom.NAN_GRADIENT] if rollouts.training else (),
                leaves=[Symptom.NO_GRADIENT] if rollouts.training and streak.has_left_all_out else (),
            ),
        )


def _diverged(rollouts: EarlyRollouts, terms: Sequence[float]) -> Iterator[Fault]:
    if rows := [
        row for row, term in enumerate(terms) if not math.isfinite(term) and math.isfinite(rollouts.rewards[row])
    ]:
        yield Fault(
            RULE,
            what=f"the KL term makes {len(rows)} of {len(terms)} finite rewards NaN or infinite",
            rows=rows,
            cause="it comes from the log-probs of the policy and the reference model, so a model has diverged",
            fix="resume from a checkpoint with finite weights, and lower the learning rate",
            default="warn",
            variant="model",
            chain=Chain(explains=[Symptom.NAN_GRADIENT]),
        )


def _own_code_copes(rollouts: EarlyRollouts, rows: Sequence[int]) -> bool:
    """An estimator of the user's may give such a value a meaning, as ranking does."""
    if rollouts.baseline != "own" or rollouts.advantages is None:
        return False
    advantages = [rollouts.advantages[row] for row in rows]
    # Rows that only another rank holds are left to that rank.
    return _are_sound(advantages) and (any(advantages) or None in advantages)


def _remedy(rollouts: EarlyRollouts, spoiled: list[int]) -> Remedy | None:
    if rollouts.advantages is None:
        return Remedy.LEAVE_OUT
    # The estimator has run. Zeroing is enough if the damage has stayed in those groups.
    rows = set(spoiled)
    if not _are_sound([each for row, each in enumerate(rollouts.advantages) if row not in rows]):
        return Remedy.LEAVE_OUT
    if rollouts.baseline == "own" and _are_sound([rollouts.advantages[row] for row in spoiled]):
        return None
    return Remedy.ZERO


def _are_sound(advantages: Sequence[float | None]) -> bool:
    return all(each is None or abs(each) < _OVERFLOWED for each in advantages)


def _source(rollouts: EarlyRollouts, bad: list[int]) -> str:
    weights = rollouts.reward_weights or {}
    culprits = [
        name
        for name, scores in (rollouts.rewards_by_function or {}).items()
        if weights.get(name, 1) and any(math.isinf(scores[row]) for row in bad)
    ]
    if culprits:
        return f"the reward function {quoted(culprits)}"
    return rollouts.names.get("reward_code", "the reward function")
