from collections import Counter
from collections.abc import Callable, Sequence

from rlguard.rules import groups
from rlguard.rules.base import Fault, Repair, Rule, counted

RULE = Rule(
    "resampling",
    "fix",
    summary="Dynamic sampling crashes on ties",
    problem="SkyRL's 'filter' sampling crashes on a batch in which every group is tied. Its 'replace' sampling copies "
    "a group together with its id, and 'filter' can keep one prompt twice; a later assertion rejects both.",
    harm="The run dies on the very batches that dynamic sampling is there to handle.",
    response="Keeps sampling after a batch of ties, within max_sample_batches. Gives each copy of a group its own id.",
    advice="Nothing. If it happens in most steps, the prompts are too easy or too hard.",
    lossless=True,
)


def all_tied(prompts: int, keep_sampling: Callable[[], None]) -> Fault:
    return Fault(
        RULE,
        what=f"the filter kept none of {counted(prompts, 'group')}",
        cause="no group's rewards differed, and the filter crashes on an empty result",
        fix="none needed; if it is frequent, check the reward function and the prompts' difficulty",
        repair=Repair(keep_sampling, "went on to the next batch"),
        variant="all tied",
    )


def check_ids(ids: Sequence[str], group_size: int, replace: Callable[[list[str]], None]) -> Fault | None:
    chunks = groups.consecutive(len(ids), group_size)
    if len(ids) % group_size or any(len({ids[row] for row in rows}) > 1 for rows in chunks):
        return None  # groups of varying size, whose ends cannot be told
    seen: Counter[str] = Counter()
    unique: list[str] = []
    for rows in chunks:
        name = ids[rows[0]]
        unique += [f"{name}#{seen[name]}" if seen[name] else name] * group_size
        seen[name] += 1
    if len(seen) == len(chunks):
        return None
    return Fault(
        RULE,
        what=f"{len(chunks) - len(seen)} of {len(chunks)} groups have the id of another group",
        cause="dynamic sampling put a prompt into the batch twice, and the trainer asserts that ids are distinct",
        fix="none needed",
        repair=Repair(lambda: replace(unique), "gave each copy its own id"),
        variant="ids",
    )
