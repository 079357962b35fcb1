import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rlguard.events import Hidden, Reason, Rollouts
from rlguard.rules.base import Chain, Fault, Rule, Symptom, quoted

PATIENCE = 10
MOST_PROMPTS = 5000
"""A shuffled sample of this size misses a task that has 0.2% of the rows once in 20,000 runs."""
RESPONSES = 32
"""For what is seen where the scores are made, which knows of no steps."""

RULE = Rule("dead-reward", "warn", "rewards", "One of several rewards never scores")


@dataclass
class History:
    batches: int = 0
    first_step: int | None = None
    prompts: int = 0
    values: dict[str, set[float]] = field(default_factory=dict)
    """The first two scores of each."""
    settled: set[str] = field(default_factory=set)
    done: bool = False


@RULE.on(Rollouts, remembers=History, needs=["extra_scores", "groups"], first=True)
def check(rollouts: Rollouts, history: History) -> Iterator[Fault]:
    if history.done:
        return
    history.first_step = history.first_step if history.batches else rollouts.step
    history.batches += 1
    history.prompts += len(set(rollouts.groups))
    functions = rollouts.rewards_by_function or {}
    parts: Mapping[str, Sequence[float]] = {**functions, **(rollouts.extra_scores or {})}
    for name in parts if len(parts) > 1 or not functions else ():
        if name in history.settled:
            continue
        values = history.values.setdefault(name, set())
        values.update(each for each in parts[name] if len(values) < 2 and not math.isnan(each))
        label = f"the {'reward function' if name in functions else 'extra key'} {quoted([name])}"
        if len(values) > 1:
            history.settled.add(name)
        elif history.batches >= PATIENCE and (values or _has_seen_enough(rollouts, history.prompts)):
            history.settled.add(name)
            if values:
                yield _constant(label, min(values), _so_far(history, rollouts.step), rollouts.hidden.get(name))
            else:
                yield _mute(label, history)
    history.done = history.batches >= PATIENCE and history.settled >= history.values.keys()


def blind(label: str, hidden: Hidden) -> Reason:
    text = quoted([hidden.text])
    if hidden.by == "prompt":
        cause = f"{label} wants a response to start with {text}, and the prompt has already opened it"
        return Reason(cause, f"put {text} in front of each response before it is scored")
    cause = f"{label} looks for {text}, a special token that the responses hold and decoding removes"
    return Reason(cause, f"make {text} an ordinary token, or score the ids")


def stripped(token: str, holding: int, responses: int) -> Fault:
    cause, fix = blind("its code", Hidden(token, "decoding"))
    what = f"the reward function does not get a token that {holding} of {responses} responses have"
    return Fault(RULE, what=what, cause=cause, fix=fix, variant=token, chain=Chain(explains=[Symptom.FLAT_REWARDS]))


def alarm_in_thread(key: str, responses: int) -> Fault:
    return Fault(
        RULE,
        what=f"{quoted([key])} was 0 for each of {responses} responses so far",
        cause="the reward function tries to set a signal handler, which fails in the thread that it is called in",
        fix="switch off its time limit, or score in a subprocess",
        chain=Chain(explains=[Symptom.FLAT_REWARDS]),
    )


def _has_seen_enough(rollouts: Rollouts, prompts: int) -> bool:
    """A function may be meant for another task's rows, which have yet to come."""
    size = rollouts.dataset_size
    return (size is not None and prompts >= size) or (rollouts.shuffled and prompts >= MOST_PROMPTS)


def _so_far(history: History, step: int | None) -> str:
    if history.first_step is not None and history.first_step > 1:  # the run has resumed
        return f"the {history.batches} batches of steps {history.first_step} to {step}"
    return f"the first {history.batches} batches"


def _mute(label: str, history: History) -> Fault:
    return Fault(
        RULE,
        what=f"{label} has not given one score",
        cause=f"it was None or NaN for the responses to all {history.prompts} prompts",
        fix="check which rows it takes for its own, and what it returns after an error",
        variant=label,
        on_every_rank=True,
    )


def _constant(label: str, value: float, batches: str, hidden: Hidden | None) -> Fault:
    cause, fix = "it may be mastered, never apply, or be broken", "if it should vary, try it on real responses"
    if hidden := hidden if value == 0 else None:
        cause, fix = blind("it", hidden)
    return Fault(
        RULE,
        what=f"{label} was {value:g} throughout {batches}",
        cause=cause,
        fix=fix,
        variant=label,
        routine=not hidden,
        on_every_rank=True,
        chain=Chain(explains=[Symptom.FLAT_REWARDS]),
    )
