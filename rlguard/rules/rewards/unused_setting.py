import os
from collections.abc import Iterator

from rlguard.events import Answer, Dataset, Plugged, Reason, Tools
from rlguard.rules.base import Chain, Fault, Rule, Symptom, counted, quoted
from rlguard.rules.data import in_dataset
from rlguard.rules.tokens import chats

RULE = Rule("unused-setting", "warn", "rewards", "A reward function or tools are configured and not used")

_NOT_RENDERED = Reason("the chat template does not write the tools into the prompt", "use one that renders `tools`")


@RULE.on(Plugged)
def check(plugged: Plugged) -> Iterator[Fault]:
    for setting, value in plugged.given.items():
        if value not in plugged.reached:
            name = "" if "//" in value else f", {quoted([os.path.basename(value)])}"  # an address may hold a password
            yield Fault(
                RULE,
                f"the run does not use the {plugged.noun} in {setting}{name}",
                *plugged.why_not,
                variant=f"{setting}{name}",
                on_every_rank=True,
                chain=Chain(explains=[Symptom.FLAT_REWARDS]),
            )


@RULE.on(Tools)
def check_prompts(tools: Tools) -> Iterator[Fault]:
    if tools.offered and tools.prompts and not any(name in text for name in tools.offered for text in tools.prompts):
        what = f"no prompt of the first batch names any of the {counted(len(tools.offered), 'tool')} that were given"
        yield Fault(RULE, what, *_NOT_RENDERED, on_every_rank=True, chain=Chain(explains=[Symptom.FLAT_REWARDS]))


@RULE.on(Dataset, needs=["answers"])
def check_rows(dataset: Dataset) -> Iterator[Fault]:
    with_tools = [each for each in dataset.answers if any(map(chats.name_of, each.tools))]
    if with_tools and not any(map(_shows_a_tool, with_tools)):
        rows = sorted({each.row for each in with_tools})
        what = f"the model is not shown the tools of any of the {counted(len(rows), 'row')} with tools that were tried"
        yield in_dataset.fault(RULE, dataset, what, _NOT_RENDERED, rows)


def _shows_a_tool(answer: Answer) -> bool:
    """Each call writes its tool's name once, so the name has to stand there more often than that."""
    text, called = (answer.seen or answer.rendered).lower(), list(map(chats.name_of, chats.calls_in(answer.chat)))
    return any(text.count(name.lower()) > called.count(name) for name in map(chats.name_of, answer.tools) if name)
