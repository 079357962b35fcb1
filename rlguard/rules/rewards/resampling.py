from collections import Counter
from collections.abc import Callable, Sequence

from rlguard.rules.base import Fault, Rule, counted
from rlguard.rules.repairs import Edits, Plan, Repair

RULE = Rule("resampling", "fix", "generation", "Dynamic sampling crashes on ties", lossless=True)


def all_tied(prompts: int, keep_sampling: Plan) -> Fault:
    return Fault(
        RULE,
        what=f"the filter kept none of {counted(prompts, 'group')}",
        cause="no group had finite rewards that differed, and the filter crashes on an empty result",
        fix="none needed; if it is frequent, check the reward function and the prompts' difficulty",
        repair=Repair(keep_sampling, "went on to the next batch"),
        variant="all tied",
    )


def check_ids(ids: Sequence[str], rename: Callable[[list[str]], Edits]) -> Fault | None:
    """Find groups that share an id. `ids` has one for each group, and `rename` gets unique ones."""
    seen: Counter[str] = Counter()
    unique: list[str] = []
    for name in ids:
        unique.append(f"{name}#{seen[name]}" if seen[name] else name)
        seen[name] += 1
    if len(seen) == len(ids):
        return None
    return Fault(
        RULE,
        what=f"{len(ids) - len(seen)} of {len(ids)} groups have the id of another group",
        cause="dynamic sampling put a prompt into the batch twice, and the trainer asserts that ids are distinct",
        fix="none needed",
        repair=Repair(lambda: rename(unique), "gave each copy its own id"),
        variant="ids",
    )
