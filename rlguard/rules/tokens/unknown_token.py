from collections.abc import Iterator, Mapping, Sequence

from rlguard.events import Tokens
from rlguard.rules.base import Fault, Rule, quoted

RULE = Rule("unknown-token", "raise", "datasets", "A token has no row in the model's embedding", is_one_finding=True)


@RULE.on(Tokens, needs=["ids", "unknown_ids", "tokenizer"], first=True)
def check(tokens: Tokens) -> Iterator[Fault]:
    if tokens.unknown_ids and tokens.embedding_size:
        rows = [row for row, ids in enumerate(tokens.ids) if not set(tokens.unknown_ids).isdisjoint(ids)]
        sizes, frozen = (tokens.embedding_size, len(tokens.tokenizer)), tokens.frozen_embedding
        yield found(tokens.unknown_ids, *sizes, tokens.special_tokens, tokens.names, rows, frozen=frozen)


def found(
    ids: Sequence[int],
    embedding_size: int,
    vocabulary: int,
    special_tokens: Mapping[int, str],
    names: Mapping[str, str],
    rows: Sequence[int] = (),
    *,
    frozen: bool = False,
) -> Fault:
    """Only an added token is named. Any other is a piece of the training text."""
    highest, named = max(ids), [special_tokens[each] for each in ids if each in special_tokens]
    token = f"the id {highest}" + (f" ({quoted([special_tokens.get(highest)])})" if highest in special_tokens else "")
    if highest >= vocabulary:
        cause = f"the tokenizer has only {vocabulary} tokens, so it did not make that id"
        fix = "tokenise the data with this model's tokenizer"
    elif len(named) == len(ids):
        cause = f"the tokenizer has {vocabulary} tokens, of which {quoted(named)} came after the model was made"
        fix = names.get("resize", "save the model again after resize_token_embeddings(len(tokenizer))")
        if frozen:
            how = names.get("train_embedding", "leave out the adapter, or give it the embedding and the output layer")
            fix += f". The embedding is frozen, so a new row would stay random; train it too: {how}"
    else:
        cause = f"the tokenizer has {vocabulary} tokens, and not only added ones are beyond the model's"
        fix = "load the tokenizer that belongs to this model"
    return Fault(
        RULE,
        what=f"a batch holds {token}, and the embedding has {embedding_size} rows",
        rows=rows,
        cause=cause,
        fix=fix,
        details={"id": highest, "embedding_size": embedding_size},
    )
