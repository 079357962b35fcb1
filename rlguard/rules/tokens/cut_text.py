from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rlguard.events import Tokens
from rlguard.rules.base import Fault, Rule, Symptom

RULE = Rule(
    "cut-text",
    "warn",
    "datasets",
    summary="Prompts or answers are cut by a length limit",
    problem="A row is longer than the length limit and is kept. A prompt loses its start, with the system message and "
    "the role header, or an answer loses its end. verl cuts prompts even with truncation=error.",
    harm="The model is rewarded for a question that it never saw whole, or learns answers that do not end. Where the "
    "framework refuses to cut, the run dies when it reaches the row.",
    response="Warns once for each dataset, at the start, with the rows. Stops there if the framework would die on "
    "one of them. Plain text with no answer part, and generated responses that reach their limit, are left alone.",
    advice="Raise the limit, or filter those rows out.",
    reports=("https://github.com/verl-project/verl/issues/3373", "https://github.com/verl-project/verl/issues/6221"),
)


@dataclass(frozen=True)
class Limit:
    tokens: int
    setting: str
    """Where the number comes from."""
    effect: str
    """What happens to a row that is over it."""
    fix: str


def in_dataset(
    noun: str, rows: Sequence[int], size: int, limit: Limit, *, complete: bool, fatal: bool = False
) -> Fault | None:
    """Not `complete` if the search ended before it had tried every row that might be too long."""
    if not rows:
        return None
    return Fault(
        RULE,
        what=f"{'' if complete else 'at least '}{len(rows)} of {size} {noun}s have more than {limit.tokens} tokens",
        rows=rows,
        dataset_size=size,
        fate="cut",
        complete=complete,
        cause=f"the limit is {limit.setting}, and {limit.effect}",
        fix=limit.fix,
        default="raise" if fatal else "warn",
        explains=[Symptom.NO_STOP] * (len(rows) == size),
    )


def length_to_fit(setting: str, lengths: Sequence[int], size: int) -> str:
    """`lengths` are those of all rows that are over the limit, also of those that are dropped for it."""
    longest_first = sorted(lengths, reverse=True)
    longest, spared = longest_first[0], size // 100
    most = longest_first[spared] if spared < len(lengths) else longest
    return f"raise {setting} to {longest}" + f", or to {most} for 99% of the rows" * (most < longest)


def in_passing(noun: str, tokens: int, limit: Limit) -> Fault:
    what = f"a {noun} has {tokens} tokens; further ones are counted"
    return Fault(RULE, what=what, cause=f"the limit is {limit.setting}, and {limit.effect}", fix=limit.fix)


def no_room(size: int, cause: str, fix: str) -> Fault:
    what = f"all {size} prompts are cut"
    return Fault(RULE, what=what, rows=range(size), dataset_size=size, fate="cut", cause=cause, fix=fix)


@RULE.on(Tokens, needs="cut")
def check(tokens: Tokens) -> Iterator[Fault]:
    cut = () if RULE.name in tokens.surveyed or tokens.teaches == "text" else tokens.cut or ()
    if rows := [row for row, lost_text in enumerate(cut) if lost_text]:
        noun, setting = "prompt" if tokens.teaches == "rollouts" else "row", tokens.names["max_length"]
        yield Fault(
            RULE,
            what=f"{len(rows)} of {len(cut)} {noun}s in a batch were cut to {tokens.limit} tokens",
            rows=rows,
            cause=f"they are longer than {setting} leaves room for",
            fix=f"raise {setting}, or filter those rows out",
        )
