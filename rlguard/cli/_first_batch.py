"""Words what `rlguard check -- COMMAND` shows of the first batch: one row, and the rewards."""

from collections.abc import Iterator, Mapping
from typing import Any

from rlguard.rules.base import counted

_OF_A_PIECE, _OF_A_RESPONSE = 300, 100
"""Characters from each end of a long text."""


def row(example: Mapping[str, Any]) -> Iterator[str]:
    turns = example["pieces"][-1]["turn"] if example["pieces"] else 0
    title = f"A {'rollout' if example['is_rollout'] else 'row'} of the first batch"
    if not example["on_tokens"]:
        title += ", whose loss is not on its tokens"
    yield f"{title}, in {turns} turns:" if turns > 1 else f"{title}:"
    for piece in example["pieces"]:
        label = "LOSS" if piece["loss"] else ("no loss" if example["on_tokens"] else "")
        turn = f"turn {piece['turn']}" if piece["loss"] else ""
        margin = f"{turn:<8}" if turns > 1 else ""
        yield f"  {margin}{label:<7} {piece['tokens']:>5} | {_shortened(piece['text'], _OF_A_PIECE)}"


def scores(batch: Mapping[str, Any]) -> Iterator[str]:
    yield f"The rewards of the first batch, over {counted(batch['size'], 'response')}:"
    width = max(map(len, batch["functions"]))
    for name, found in batch["functions"].items():
        yield f"  {name:<{width}}  {_range(found)}"
    for response in batch["responses"]:
        yield ""
        yield "  " + ", ".join(f"{name} {_number(score)}" for name, score in response["scores"].items())
        yield f"  | {_shortened(response['text'], _OF_A_RESPONSE)}"


def _range(found: Mapping[str, float] | None) -> str:
    if found is None:
        return "no score at all"
    if found["lowest"] == found["highest"]:
        return f"always {_number(found['lowest'])}"
    return f"{_number(found['lowest'])} to {_number(found['highest'])}, mean {_number(found['mean'])}"


def _number(score: float | None) -> str:
    return "none" if score is None else f"{score:.4g}"


def _shortened(text: str, end: int) -> str:
    return text if len(text) < 3 * end else f"{text[:end]} [...] {text[-end:]}"
