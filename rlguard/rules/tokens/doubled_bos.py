from collections.abc import Iterator

from rlguard.events import Tokens
from rlguard.rules.base import Fault, Rule, quoted

RULE = Rule(
    "doubled-bos",
    "warn",
    "datasets",
    summary="Rows start with two BOS tokens",
    problem="Text that already starts with BOS gets another, most often because a chat template has rendered it and "
    "the tokenizer then adds its own.",
    harm="The model is tuned on a start that it never saw before, and that it will not get when it is used.",
    response="Warns in the first batches. It is quiet where BOS also serves as EOS or as padding, as two may then "
    "rightly meet.",
    advice="Give the trainer the messages instead of the rendered text, or tokenise with add_special_tokens=False.",
    reports=("https://github.com/huggingface/trl/issues/1400",),
)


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
