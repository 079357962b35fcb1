from collections.abc import Iterator

from rlguard.events import Cut, Dataset, Reason, Tokens
from rlguard.rules.base import Chain, Fault, Rule, Symptom
from rlguard.rules.data import in_dataset

RULE = Rule("cut-text", "warn", "datasets", "Prompts or answers are cut by a length limit")


@RULE.on(Dataset, needs=["cuts"])
def check_dataset(dataset: Dataset) -> Iterator[Fault]:
    size = dataset.length
    for cut in (each for each in dataset.cuts if each.rows):
        limit = cut.limit
        what = f"{len(cut.rows)} of {size} {cut.noun}s have more than {limit.tokens} tokens"
        cause = f"the limit is {limit.setting}, and {limit.effect}"
        if size is None:
            yield Fault(RULE, f"a {cut.noun} has {cut.lengths[0]} tokens; further ones are counted", cause, limit.fix)
            continue
        if limit.tokens < 0:
            what = f"all {size} {cut.noun}s are cut"
            cause = f"{limit.setting} is {limit.tokens}, so each loses its first {-limit.tokens} tokens"
        yield in_dataset.fault(
            RULE,
            dataset,
            what,
            Reason(cause, fix_for(cut, size)),
            cut.rows,
            cut.complete,
            fate="cut",
            default="raise" if cut.fatal else "warn",
            routine=cut.harmless,
            chain=Chain(explains=[Symptom.NO_STOP] if len(cut.rows) == size else ()),
        )


def fix_for(cut: Cut, size: int) -> str:
    """Give the limit that would suit all rows, and the one for 99%, where the lengths are known."""
    if not cut.lengths:
        return cut.limit.fix
    longest_first, spared = sorted(cut.lengths, reverse=True), size // 100
    fix = f"{cut.limit.fix} to {longest_first[0]}"
    if spared < len(longest_first) and longest_first[spared] < longest_first[0]:
        fix += f", or to {longest_first[spared]} for 99% of the rows"
    return fix


@RULE.on(Tokens, needs=["cut", "limit"])
def check(tokens: Tokens) -> Iterator[Fault]:
    cut = () if tokens.cuts_are_known or tokens.teaches == "text" else tokens.cut or ()
    if rows := [row for row, lost_text in enumerate(cut) if lost_text]:
        noun, setting = "prompt" if tokens.teaches == "rollouts" else "row", tokens.names.get("max_length", "the limit")
        yield Fault(
            RULE,
            what=f"{len(rows)} of {len(cut)} {noun}s in a batch were cut to {tokens.limit} tokens",
            rows=rows,
            cause=f"they are longer than {setting} leaves room for",
            fix=f"raise {setting}, or filter those rows out",
        )
