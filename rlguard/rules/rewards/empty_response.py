from collections.abc import Sequence

from rlguard.rules.base import Fault, Rule

RULE = Rule("empty-response", "raise", "generation", "A rollout has no tokens")


def check(rows: Sequence[int], size: int, *, fatal: bool, source: str, effect: str = "") -> Fault | None:
    if not rows:
        return None
    return _fault(f"{len(rows)} of {size} responses have no tokens", rows, fatal, source, effect)


def single(source: str, *, fatal: bool = True, effect: str = "") -> Fault:
    return _fault("a response has no tokens", (), fatal, source, effect)


def _fault(what: str, rows: Sequence[int], fatal: bool, source: str, effect: str) -> Fault:
    effect = effect or ("the trainer cannot go on with" if fatal else "still takes part in its group's baseline")
    return Fault(
        RULE,
        what=what,
        rows=rows,
        cause=f"{source} returned an empty response, which {effect}",
        fix=f"check {source} for aborted requests and prompts that fill the context; return at least an EOS token",
        default="raise" if fatal else "warn",
    )
