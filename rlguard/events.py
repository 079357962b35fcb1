"""What a run looks like to a rule, whatever the framework: plain, read-only data.

An adapter may give a function for any field. It is called when the field is first read, so a costly field costs nothing
until a rule needs it. A field that a framework cannot supply is None.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType
from typing import Any, Generic, Literal, TypeVar

T = TypeVar("T")
_LAZY = (FunctionType, MethodType, BuiltinMethodType, partial)
"""Not everything callable, as a model or a tokenizer is."""


class FieldFailed(Exception):
    """A lazy field raised. That is its adapter's bug, and not that of the rule which read it."""


class Field(Generic[T]):
    def __init__(self, default: Any = None) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, event: "Event", owner: type | None = None) -> T:
        if event is None:
            return self
        value = event._given.get(self._name, self._default)
        try:
            # From now on, the event's own attribute hides this one.
            value = vars(event)[self._name] = _frozen(value() if isinstance(value, _LAZY) else value)
        except Exception as error:
            raise FieldFailed(self._name) from error
        return value  # type: ignore[no-any-return]


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return MappingProxyType({key: _frozen(each) for key, each in value.items()})
    if isinstance(value, (list, range)):
        return tuple(map(_frozen, value)) if list in map(type, value) else tuple(value)
    return value


class Event:
    step: Field[int | None] = Field()
    """The number under which the framework logs this step."""
    names: Field[Mapping[str, str]] = Field({})
    """This framework's spelling of what a message may name. It holds only the settings that apply to this run."""
    users_code: Field[str] = Field("")
    """The user's own code that comes after what the event shows, if any. A finding then warns at most."""
    source_rows: Field[Sequence[int | None] | None] = Field()
    """For each row, its number in the user's dataset."""
    ranks: Field[Sequence[int] | None] = Field()
    """For each row, the rank that holds it, where every rank gets this same event."""

    _given: Mapping[str, Any]

    def __init__(self, **fields: Any) -> None:
        vars(self)["_given"] = MappingProxyType(fields)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("an event is read-only")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("an event is read-only")


@dataclass(frozen=True)
class Split:
    """The product of some of a Setup's `sizes` is divided by the product of others."""

    dividend: tuple[str, ...]
    divisor: tuple[str, ...]
    harm: str = ""
    """What a remainder does in this run. Empty if it does nothing, or if the framework explains it by itself."""
    fatal: bool = False
    adjustable: tuple[str, ...] = ()
    """The sizes that the user would change."""


class Setup(Event):
    """Once, before the first step."""

    model: Field[Any] = Field()
    reference_model: Field[Any] = Field()
    reward_models: Field[Sequence[Any] | None] = Field()
    tokenizer: Field[Any] = Field()
    optimizer: Field[Mapping[str, Any] | None] = Field()
    """Its settings."""
    dataset_size: Field[int | None] = Field()
    samples_per_row: Field[int] = Field(1)
    """How many responses are generated for each row of the dataset."""
    batch_size: Field[int | None] = Field()
    """The samples in one optimizer step, over all ranks."""
    micro_batch_size: Field[int | None] = Field()
    data_parallel_size: Field[int | None] = Field()
    steps: Field[int | None] = Field()
    """The most optimizer steps that the run can take. None also for a run that is not meant to train."""
    sizes: Field[Mapping[str, int]] = Field({})
    """The numbers of the batch arithmetic, by this framework's name for each."""
    splits: Field[Sequence[Split]] = Field(())


class Tokens(Event):
    """One of the first collated batches, as the model gets it."""

    ids: Field[Sequence[Sequence[int]]] = Field()
    loss_mask: Field[Sequence[Sequence[bool]] | None] = Field()
    """None for prompts."""
    cut: Field[Sequence[bool] | None] = Field()
    """Rows that are known to have lost text to the length limit."""
    limit: Field[int | None] = Field()
    surveyed: Field[bool] = Field(False)
    """The whole dataset was checked for cut and unlabelled rows at the start, so a sample of it adds nothing."""


Baseline = Literal["group", "batch", "other", "own"]


class Rollouts(Event):
    """One generation batch of training, with one row for each response and no padding rows.

    An entry is None where another rank holds the row and the framework does not share that value.
    """

    rewards: Field[Sequence[float]] = Field()
    """After any subclass, and before any KL term or repair."""
    groups: Field[Sequence[Hashable]] = Field()
    """Rows with the same id answer the same prompt."""
    lengths: Field[Sequence[int]] = Field()
    ids: Field[Sequence[Sequence[int] | None] | None] = Field()
    stop_reasons: Field[Sequence[str] | None] = Field()
    rewards_by_function: Field[Mapping[str, Sequence[float]] | None] = Field()
    reward_weights: Field[Mapping[str, float] | None] = Field()
    unscored: Field[Sequence[bool] | None] = Field()
    """Rows whose reward is NaN as the framework's own way to say 'no score'."""
    advantages: Field[Sequence[float | None] | None] = Field()
    """Of a row's tokens that count in the loss, the value that is furthest from 0."""
    baseline: Field[Baseline] = Field("other")
    """What the estimator compares a reward with. "own": the user's code made the advantages, or changed them."""
    scales_each_function: Field[bool] = Field(False)
    """The estimator reads the rewards by function, not their sum."""
    kl_in_reward: Field[bool] = Field(False)
    kl_terms: Field[Sequence[float] | None] = Field()
    advantages_before_kl: Field[Sequence[float] | None] = Field()
    """Where the KL term is added after the baseline is taken off."""
    all_masked: Field[bool] = Field(False)
    """Every response hit the length limit, and is masked out of the loss for it."""
    other_signal: Field[bool] = Field(False)
    """The step also learns from something that these rewards do not show, such as a teacher."""


class EarlyRollouts(Rollouts):
    """A batch for a repair that must precede the estimator. It also comes for evaluation and for discarded batches.

    `advantages` is filled in if the estimator has run, because every reward was finite or the user's code came first.
    """

    training: Field[bool] = Field(True)


class Step(Event):
    """An optimizer step, or a log of several."""

    loss: Field[float | None] = Field()
    gradient_norm: Field[float | None] = Field()
    learning_rate: Field[float | None] = Field()
    skipped: Field[bool | None] = Field()
    log_prob_gap: Field[float | None] = Field()
    """The mean of the inference engine's log-probs minus the trainer's."""
