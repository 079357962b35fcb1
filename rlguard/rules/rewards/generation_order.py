import re
from collections.abc import Callable, Sequence

from rlguard.rules.base import Fault, Rule
from rlguard.rules.repairs import Edits, Repair

RULE = Rule("generation-order", "fix", "generation", "Completions come back in the wrong order", lossless=True)

_REQUEST = re.compile(r"(?:batch_)?req_(\d+)")


def check(request_ids: Sequence[object], reorder: Callable[[list[object]], Edits]) -> Fault | None:
    numbers = {each: int(match[1]) for each in request_ids if (match := _REQUEST.fullmatch(str(each)))}
    if len(numbers) < len(request_ids):
        return None
    ordered = sorted(request_ids, key=numbers.__getitem__)
    moved = [row for row, (now, wanted) in enumerate(zip(request_ids, ordered, strict=True)) if now != wanted]
    if not moved:
        return None
    return Fault(
        RULE,
        what=f"{len(moved)} of {len(request_ids)} completions would go to the wrong prompt",
        rows=moved,
        cause="the results are in the order that they finished",
        fix="none needed; or upgrade to transformers 5",
        repair=Repair(lambda: reorder(ordered), "put back in the prompts' order"),
    )
