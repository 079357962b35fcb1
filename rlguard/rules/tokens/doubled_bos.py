from collections.abc import Iterator

from rlguard.events import Tokens
from rlguard.rules.base import Fault, Rule, quoted

RULE = Rule("doubled-bos", "warn", "datasets", "Rows start with two BOS tokens")


@RULE.on(Tokens, needs=["ids", "bos_id"])
def check(tokens: Tokens) -> Iterator[Fault]:
    bos = tokens.bos_id
    if bos is None or bos in (tokens.eos_id, tokens.pad_id):
        return
    if rows := [row for row, ids in enumerate(tokens.ids) if tuple(ids[:2]) == (bos, bos)]:
        name, noun = quoted([tokens.special_tokens.get(bos, bos)]), "prompt" if tokens.teaches == "rollouts" else "row"
        if tokens.adds_bos and "bos" in tokens.names:
            cause = "the tokenizer adds it to text that already starts with it, as a chat template's output does"
            fix = tokens.names["bos"]
        else:
            cause = "it is written twice, by two of the row's text, its template and the code that tokenises it"
            fix = f"take {name} off the start of the text"
        yield Fault(
            RULE,
            what=f"{len(rows)} of {len(tokens.ids)} {noun}s in a batch start with {name} twice",
            rows=rows,
            cause=cause,
            fix=fix,
            on_every_rank=True,
        )
