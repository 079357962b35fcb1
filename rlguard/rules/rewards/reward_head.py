from collections.abc import Iterator

from rlguard.events import Head, Setup
from rlguard.rules.base import Fault, Rule, quoted

RULE = Rule("reward-head", "warn", "steps", "A reward model's head is random, frozen or of the wrong size")


@RULE.on(Setup, needs=["reward_heads"])
def check(setup: Setup) -> Iterator[Fault]:
    for head in setup.reward_heads:
        if found := _problem(head, setup):
            what, cause, fix = found
            yield Fault(RULE, what=what, cause=cause, fix=fix, variant=what, on_every_rank=True)


def _problem(head: Head, setup: Setup) -> tuple[str, str, str] | None:
    name = quoted([head.name])
    if head.new and not head.in_training:
        cause, fix = f"its checkpoint has no {name} that fits", "load a checkpoint that was trained as a reward model"
        if head.unused:
            cause += f", but {quoted(head.unused)}"
            setting = setup.names.get("head_name")
            fix = f"set {setting} to {quoted(head.unused[:1])}" if setting else "load it with the class that saved it"
        return "the reward model scores with a random head", cause, fix
    if head.outputs > 1:
        use = "the loss compares all of them" if head.in_training else "the first is taken for the reward"
        what = f"the reward model's head has {head.outputs} outputs"
        return what, f"it is a classifier, and {use}", "use a model with num_labels=1"
    if head.new and not head.trainable:
        fix = (setup.names.get("train_head", "") if setup.has_adapter else "") or f"set requires_grad=True for {name}"
        cause = f"{name} is random and frozen" + (", and an adapter is saved without it" if setup.has_adapter else "")
        return "the reward model's new head is not trained", cause, fix
    return None
