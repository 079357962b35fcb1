"""An event is what a run looks like to a rule, whatever the framework: plain, read-only data.

An adapter may give a function for any field. It is called when the field is first read, so a costly field costs nothing
until a rule needs it. A field that a framework cannot supply is None.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, FunctionType, GeneratorType, MappingProxyType, MethodType
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

T = TypeVar("T")
E = TypeVar("E", bound="Event")
Part = Literal["datasets", "batches", "generation", "rewards", "steps", "checkpoints"]
"""A run consists of some of these parts. Each counts as watched once a rule has checked an event of it."""
_LAZY = (FunctionType, MethodType, BuiltinMethodType, partial)
"""Not everything callable, as a model or a tokenizer is."""
_PLAIN = frozenset({type(None), bool, int, float, str, tuple})
IN_THE_SOURCE = object()
"""It stands for a field's value in `Event.read_from`."""


class FieldFailed(Exception):
    """A lazy field raised. That is its adapter's bug, and not that of the rule which read it."""

    @property
    def origin(self) -> BaseException:
        """The error itself, however many fields lie between."""
        error = self.__cause__ or self
        return error.origin if isinstance(error, FieldFailed) and error is not self else error


class ReadOnly(AttributeError):
    def __init__(self) -> None:
        super().__init__("an event is read-only")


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
            if value is IN_THE_SOURCE:
                value = getattr(event._source, self._name)
            if type(value) not in _PLAIN:
                value = _frozen(value() if isinstance(value, _LAZY) else value)
            event.__dict__[self._name] = value  # from now on, that hides this descriptor
        except Exception as error:
            raise FieldFailed(self._name) from error
        return value  # type: ignore[no-any-return]


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return MappingProxyType({key: _frozen(each) for key, each in value.items()})
    if isinstance(value, GeneratorType):
        return tuple(value)
    if isinstance(value, (list, range)):
        return tuple(map(_frozen, value)) if list in map(type, value) else tuple(value)
    return value


class Event:
    step: Field[int | None] = Field()
    """The number under which the framework logs this step."""
    trainer: Field[str] = Field("")
    """What the summary calls the trainer, where a process may have several."""
    names: Field[Mapping[str, str]] = Field({})
    """This framework's spelling of what a message may name. It holds only the settings that apply to this run."""
    users_code: Field[str] = Field("")
    """The user's own code that comes after what the event shows, if any. A finding then warns at most."""
    held_back: Field[str] = Field("")
    """Any other reason why a repair might do harm in this run. A finding that has one then only warns."""
    source_rows: Field[Sequence[int | None] | None] = Field()
    """For each row, its number in the user's dataset."""
    ranks: Field[Sequence[int] | None] = Field()
    """For each row, the rank that holds it, where every rank gets this same event."""

    _given: Mapping[str, Any]
    _source: object

    _fields: ClassVar[frozenset[str]]

    def __init_subclass__(cls) -> None:
        cls._fields = frozenset(name for name in dir(cls) if isinstance(getattr(cls, name), Field))

    def __init__(self, **fields: Any) -> None:
        if not self._fields.issuperset(fields):
            raise TypeError(_misspelt(type(self), next(name for name in fields if name not in self._fields)))
        self.__dict__["_given"] = fields

    @classmethod
    def read_from(cls: type[E], source: object, fields: Mapping[str, object], **known: Any) -> E:
        """Make one whose fields are the source's attributes, which costs a small model's step far less.

        `fields` maps their names to IN_THE_SOURCE. Those that are `known` are final, and need no working out.
        """
        event = object.__new__(cls)
        event.__dict__.update(known, _given=fields, _source=source)
        return event

    @property
    def parts(self) -> tuple[Part, ...]:
        """The parts of the run whose data it holds."""
        return ()

    @property
    def size(self) -> int | None:
        """How many rows it has, if it is a batch."""
        return None

    def __setattr__(self, name: str, value: object) -> None:
        raise ReadOnly

    def __delattr__(self, name: str) -> None:
        raise ReadOnly


@dataclass(frozen=True)
class Division:
    """The product of some of a Setup's `sizes` is divided by the product of others."""

    dividend: tuple[str, ...]
    divisor: tuple[str, ...]
    harm: str = ""
    """What a remainder does in this run. Empty if it does nothing, or if the framework explains it by itself."""
    fatal: bool = False
    adjustable: tuple[str, ...] = ()
    """The sizes that the user would change."""


@dataclass(frozen=True)
class Head:
    """The last layer of a reward model."""

    name: str
    outputs: int
    new: bool
    """It is known to hold the random values that it was made with."""
    in_training: bool
    """The run trains this reward model, and does not only score with it."""
    trainable: bool
    unused: tuple[str, ...] = ()
    """Heads in the checkpoint that were not loaded."""


@dataclass(frozen=True)
class RowCount:
    """What has become of the training set's rows, as far as the rules that are on have seen."""

    given: int | None
    """None for a stream."""
    lost: Mapping[str, int]
    """By rule: dropped, or kept with nothing to teach."""
    cut: int
    complete: bool
    """False if a search for long rows ended early, so that there may be more."""
    counted: bool = True
    """False if rlguard has not seen how the rows were prepared. `lost` and `cut` then say nothing."""


class Reason(NamedTuple):
    cause: str
    fix: str


class Limit(NamedTuple):
    tokens: int
    setting: str
    """It says where the number comes from."""
    effect: str
    """It says what happens to a row that is over the limit."""
    fix: str


@dataclass(frozen=True)
class Cut:
    """Some rows are over a length limit, and the framework keeps them."""

    noun: str
    """It names what is too long, such as "prompt"."""
    rows: Sequence[int]
    limit: Limit
    complete: bool = True
    """False if the search ended before it had tried every row that might be too long."""
    lengths: Sequence[int] = ()
    """Where they are known: those of all rows that are over the limit, also of those that are dropped for it."""
    fatal: bool = False
    """The framework will die on one of them."""
    harmless: bool = False
    """They are plain text, which may end anywhere."""


@dataclass(frozen=True)
class BadColumn:
    """The trainer cannot read a column, in some rows or at all."""

    name: str
    reason: Reason
    rows: Sequence[int] = ()
    is_missing: bool = False
    fatal: bool = True


@dataclass(frozen=True)
class Answer:
    """One row, or one side of a pair, as the dataset has it, beside the text that the model gets."""

    row: int
    texts: Sequence[str]
    """The turns that are meant to be taught."""
    rendered: str
    """The whole row as the template writes it. What that leaves out is not expected to be taught."""
    taught: Sequence[str]
    """Each stretch of the text that carries loss."""
    why_not: Callable[[], Reason]
    """It gives the likely reason, if the two differ."""
    seen: str | None = None
    """The whole row as the model gets it, where that is put together from pieces."""
    optional: Sequence[str] = ()
    """Earlier turns, which may be taught whole or not at all."""
    chat: Sequence[Mapping[str, Any]] = ()
    tools: Sequence[Any] = ()
    teaches_all_roles: bool = False
    """The loss is meant to cover the whole chat."""
    why_others: Callable[[], Reason] | None = None
    """It gives the likely reason, if another role's turn carries loss."""
    users_header: str = ""
    """The template opens a user's turn with this."""


Source = Callable[[int], Mapping[str, Any] | None]
"""For the evidence, it gives the columns of the row with that number, such as `text`."""
EVAL_SET = "eval set"


class Dataset(Event):
    """A dataset as the framework has prepared it, or has failed to.

    An adapter gives the fields that show at one place, so one dataset may come in several events. Rows are numbered as
    in the user's data.
    """

    label: Field[str] = Field("")
    """That of a set which is not for training starts with EVAL_SET."""
    numbering: Field[str] = Field("")
    """It says how the rows are numbered, where that may not be the user's way."""
    length: Field[int | None] = Field()
    """How many rows were looked at. None for some rows of a stream."""
    evidence: Field[Source | None] = Field()
    is_needed: Field[bool] = Field(True)
    """The run cannot do without its rows."""
    why_empty: Field[Reason] = Field()
    dropped: Field[Mapping[Reason, Sequence[int]]] = Field()
    dropped_by_rlguard: Field[bool] = Field(False)
    bad_columns: Field[Sequence[BadColumn]] = Field()
    cuts: Field[Sequence[Cut]] = Field()
    keeps_a_stop: Field[bool] = Field()
    """False if every row is cut, and none is left with a stop token that counts in the loss."""
    has_eos: Field[bool] = Field()
    without_loss: Field[Mapping[Reason, Sequence[int]]] = Field()
    all_were_tried: Field[bool] = Field(True)
    """False if the search for rows without loss ended early."""
    answers: Field[Sequence[Answer]] = Field()
    """Those of a sample of the rows. A pair may give both of its own."""
    identical: Field[Mapping[int, Reason]] = Field()
    """The pairs whose two sides reach the model as the same tokens."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return () if self.label.startswith(EVAL_SET) else ("datasets",)


class TrainingSet(Event):
    """The dataset that a trainer will train on, where that is known long before its Setup."""

    rows: Field[RowCount] = Field()


class Setup(Event):
    """Once, before the first step. Where the models are loaded apart from the trainer, each gives one of its own."""

    model: Field[Any] = Field()
    reference_model: Field[Any] = Field()
    reward_models: Field[Sequence[Any] | None] = Field()
    tokenizer: Field[Any] = Field()
    optimizer: Field[Mapping[str, Any] | None] = Field()
    """Its settings."""
    trainable: Field[int | None] = Field()
    """How many of the model's tensors get a gradient."""
    has_adapter: Field[bool] = Field(False)
    shared_with_reference: Field[Sequence[str]] = Field(())
    """The names of the trainable tensors that the reference model holds too."""
    reward_heads: Field[Sequence[Head]] = Field(())
    dataset_size: Field[int | None] = Field()
    rows: Field[RowCount | None] = Field()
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
    divisions: Field[Sequence[Division]] = Field(())


class Pairs(Event):
    """The preference pairs of one optimizer step as the model gets them, where no Dataset has shown them."""

    count: Field[int] = Field(0)
    identical: Field[Mapping[int, Reason]] = Field()
    """Those whose two sides are the same tokens, by their place in the batch."""

    parts = ("batches",)


Teaching = Literal["answers", "text", "preferences", "rollouts", "other"]


class Tokens(Event):
    """One of the first collated batches, as the model gets it: its first rows, with packed ones apart."""

    ids: Field[Sequence[Sequence[int]]] = Field()
    """Without padding. A pair is two rows, and a rollout is its prompt and its response."""
    loss_mask: Field[Sequence[Sequence[bool]] | None] = Field()
    """True for the tokens that the model is taught. None where the loss is not on tokens, as for a reward model."""
    teaches: Field[Teaching] = Field("other")
    """Rows of "text" have no answer part, and may begin and end anywhere."""
    cut: Field[Sequence[bool] | None] = Field()
    """Rows that have lost text to the length limit. Of a rollout, only the prompt counts."""
    limit: Field[int | None] = Field()
    cuts_are_known: Field[bool] = Field(False)
    masks_are_known: Field[bool] = Field(False)
    """A Dataset has shown them for all rows, so that a sample adds nothing."""
    shuffled: Field[bool] = Field(False)
    """The rows are known to come in a random order."""
    last: Field[bool] = Field(False)
    """No further batch gives this event."""
    tokenizer: Field[Any] = Field()
    special_tokens: Field[Mapping[int, str]] = Field({})
    bos_id: Field[int | None] = Field()
    eos_id: Field[int | None] = Field()
    pad_id: Field[int | None] = Field()
    adds_bos: Field[bool] = Field(False)
    """The tokenizer puts BOS before a text unless it is told not to."""
    chat_template: Field[str] = Field("")
    stop_ids: Field[Sequence[int] | None] = Field()
    """The tokenizer's EOS, and the others at which the model says that it ends."""
    ignored_stop_ids: Field[Sequence[int]] = Field(())
    """Those at which this run's generation does not end."""
    untrained_stop_ids: Field[Sequence[int]] = Field(())
    """Those that a frozen output layer cannot tell from another token, or from the mean of all."""
    embedding_size: Field[int | None] = Field()
    frozen_embedding: Field[bool] = Field(False)
    unknown_ids: Field[Sequence[int]] = Field(())
    """The batch's ids, also in its padding, that are sure to reach an embedding which has no row for them."""

    @property
    def size(self) -> int:
        return len(self.ids or self.loss_mask or ())

    @property
    def parts(self) -> tuple[Part, ...]:
        return ("batches", "generation") if self.teaches == "rollouts" else ("batches",)


class Turn(NamedTuple):
    """The inference engine's answer to one request."""

    start: int
    """How many tokens the request had."""
    context: tuple[int, ...]
    """The last few of them."""
    ids: tuple[int, ...]
    log_probs: tuple[float, ...] | None


class Trajectories(Event):
    """A sample of the rollouts as they will be trained on, beside what the engine has returned for them."""

    ids: Field[Sequence[Sequence[int]]] = Field()
    """Each row is a prompt and all that follows it."""
    loss_mask: Field[Sequence[Sequence[bool]]] = Field()
    log_probs: Field[Sequence[Sequence[float] | None]] = Field()
    """Those that are handed on as the engine's. They belong to the last tokens of their row."""
    turns: Field[Sequence[Turn]] = Field()
    """Those of all these rows, in any order and among any others."""
    tokenizer: Field[Any] = Field()

    parts = ("generation",)

    @property
    def size(self) -> int:
        return len(self.ids or ())


class Images(Event):
    """The image placeholders in some rows that are about to reach the model, beside what their images need."""

    placeholders: Field[Sequence[int]] = Field()
    needed: Field[Sequence[int]] = Field()
    unit: Field[Literal["token", "image"]] = Field("token")
    """Where only images are counted, so are their placeholders."""
    limit: Field[int | None] = Field()
    """The length to which the rows were cut."""
    sampled: Field[Sequence[int]] = Field()
    """For each row, how many placeholders the policy has written itself."""
    placeholder: Field[tuple[int, str]] = Field()
    """Its id and its text."""
    is_fatal: Field[bool] = Field(False)
    """This model is known to refuse such a row."""


class Tools(Event):
    """The first prompts of a run that offers the policy some tools."""

    offered: Field[Sequence[str]] = Field()
    """Their names."""
    prompts: Field[Sequence[str]] = Field()


class Plugged(Event):
    """The reward functions or the tools that a run's settings name, beside those that it has loaded and can reach."""

    noun: Field[str] = Field()
    given: Field[Mapping[str, str]] = Field()
    """The file or the model in each setting."""
    reached: Field[Sequence[str]] = Field()
    why_not: Field[Reason] = Field()


Baseline = Literal["group", "batch", "other", "own"]


@dataclass(frozen=True)
class Hidden:
    """Text that a reward function looks for, and never gets."""

    text: str
    by: Literal["decoding", "prompt"]
    """It is a special token that decoding removes, or the prompt ends on it."""


class Saved(NamedTuple):
    """A checkpoint that was complete."""

    step: int
    path: str
    rotates: bool = False
    """The framework removes it in time, and rlguard can keep it from that."""
    parts: Sequence[str] = ()
    """Folders that a resume from it needs, and that rotation removes one by one."""


class Past(Protocol):
    """What a run has measured up to this batch."""

    means: Mapping[str, float]
    """Those of this batch's rewards, by the names of their curves."""

    def recent(self, curve: str) -> Sequence[tuple[int, float]]:
        """Return the latest values of a curve, each with its step."""

    def saved_by(self, step: int) -> tuple[Saved | None, bool]:
        """Return the last checkpoint up to this step that is still there, and whether one has ever been made."""

    def why_no_room(self, saved: Saved) -> str:
        """Say why the disk cannot hold it beside the next save, or return ''."""

    def responses(self, rollouts: "Rollouts") -> Sequence[Mapping[str, Any]]:
        """Return a few of the batch's responses for the evidence, or none if that is off."""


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
    prompt_ids: Field[Sequence[Sequence[int] | None] | None] = Field()
    tokenizer: Field[Any] = Field()
    stop_reasons: Field[Sequence[str] | None] = Field()
    entropy: Field[float | None] = Field()
    """The mean over the batch's tokens."""
    rewards_by_function: Field[Mapping[str, Sequence[float]] | None] = Field()
    reward_weights: Field[Mapping[str, float] | None] = Field()
    extra_scores: Field[Mapping[str, Sequence[float]] | None] = Field()
    """Numbers that the reward function returns beside the reward. None is given as NaN."""
    hidden: Field[Mapping[str, Hidden]] = Field({})
    """By reward function."""
    dataset_size: Field[int | None] = Field()
    shuffled: Field[bool] = Field(False)
    in_order: Field[bool] = Field(False)
    """The prompts may come in an order that the user has chosen, as in a curriculum."""
    unscored: Field[Sequence[bool] | None] = Field()
    """Rows whose reward is NaN as the framework's own way to say 'no score'."""
    advantages: Field[Sequence[float | None] | None] = Field()
    """Of a row's tokens that count in the loss, the value that is furthest from 0."""
    any_advantage: Field[bool | None] = Field()
    """Whether any of them is not 0. None where the rewards and the baseline decide that."""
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
    no_loss_tokens: Field[bool] = Field(False)
    """For whatever reason, no token counts in the loss."""
    other_signal: Field[bool] = Field(False)
    """The step also learns from something that these rewards do not show, such as a teacher."""

    past: Past
    """The run sets this before its rules get the event."""

    @property
    def size(self) -> int:
        return len(self.rewards or self.lengths or self.ids or self.groups or ())

    parts: tuple[Part, ...] = ("rewards",)


class EarlyRollouts(Rollouts):
    """A batch for a repair that must precede the estimator. It also comes for evaluation and for discarded batches.

    `advantages` is filled in if the estimator has run, because every reward was finite or the user's code came first.
    """

    training: Field[bool] = Field(True)

    @property
    def parts(self) -> tuple[Part, ...]:  # type: ignore[override]
        return ("rewards",) if self.training else ()


Gradient = Literal["sound", "huge", "not finite"]
"""The values of a "huge" gradient are finite, and its norm overflows."""


class Step(Event):
    """One optimizer step."""

    role: Field[str] = Field("model")
    """Which model is trained, where a run has several."""
    number: Field[int | None] = Field()
    """Counts that model's optimizer steps since the job started, from 1."""
    loss: Field[float | None] = Field()
    """Of this rank's rows."""
    gradient_norm: Field[float | None] = Field()
    """Before clipping. It is the same on every rank."""
    gradient: Field[Gradient | None] = Field()
    """As the update gets it, after clipping and the user's code. It is read only if the norm is not finite."""
    learning_rate: Field[float | None] = Field()
    skipped: Field[bool | None] = Field()
    """By the framework."""
    can_skip: Field[bool] = Field(False)
    """The update is still to come, and every rank can leave it out."""
    scaled: Field[bool] = Field(False)
    """A loss scaler is on, which skips steps while it looks for its scale."""
    sound_at: Field[float] = Field(0.0)
    """The time.time() of the latest sound step that no check has wanted."""
    log_prob_gap: Field[float | None] = Field()
    absolute_gap: Field[float | None] = Field()
    """Both are those of the latest EngineGap."""

    parts = ("steps",)


class EngineGap(Event):
    """How far the inference engine's log-probs are from the trainer's, in one generation batch."""

    MEASURES = ("log_prob_gap", "absolute_gap")

    log_prob_gap: Field[float | None] = Field()
    """The mean of the engine's log-probs minus the trainer's."""
    absolute_gap: Field[float | None] = Field()
    """The mean of the sizes of those differences."""
    plain_sampling: Field[bool] = Field(True)
    """The engine samples from the model's own distribution, or one near it."""
    lagging: Field[bool] = Field(False)
    """The engine is meant to be some steps behind."""


class ReferenceGap(Event):
    """How far the policy is from the reference before the first update of a run that has not resumed."""

    kl: Field[float] = Field()
    """An estimate of the divergence for each token, which may be negative."""
    tokens: Field[int] = Field()
    """It is the mean over at least so many."""
    same_weights: Field[bool] = Field()
    """Both are known to start from the same."""
    dropout: Field[Mapping[str, float]] = Field({})
    """The rate of each kind that is at work in the policy. "layers" is that of its Dropout modules."""


class Leak(Event):
    """What a packed row does when the row before it is changed."""

    change: Field[float] = Field()
    """How far the model's last state at its first token moves, as a share of that state's size."""
    has_experts: Field[bool] = Field(False)
    """The tokens of a batch share the experts' arithmetic, so each rounds the others' results a little."""
    attention: Field[str] = Field("")
    """The name of its implementation."""


class Weights(Event):
    """A look at the tensors that are trained or saved: after some steps, before a save, and at the end."""

    role: Field[str] = Field("model")
    occasion: Field[Literal["step", "save", "end"]] = Field("step")
    finite: Field[bool | None] = Field()
    ruined: Field[str] = Field("")
    """The name of a tensor that is not finite, if this rank knows one."""
    trained_are_finite: Field[bool] = Field(False)
    """Of a model that is not finite: only frozen tensors or buffers are at fault."""
    finite_at_start: Field[bool] = Field(True)
    moved: Field[bool | None] = Field()
    kept: Field[float | None] = Field()
    """The share of Adam's update that half-precision weights have kept."""
    half_precision: Field[str] = Field("")
    """The type of most of them, if it has 16 bits."""
    adam: Field[bool] = Field(False)
    steps: Field[int] = Field(0)
    """Since the job started, with the skipped ones."""
    skipped: Field[int] = Field(0)
    skipped_by_scaler: Field[int] = Field(0)
    full_rate_steps: Field[int] = Field(0)
    """The steps that were applied after the warm-up."""
    bad_update: Field[bool] = Field(False)
    """A gradient that was not finite has been applied."""
    any_gradient: Field[bool | None] = Field()
    highest_rate: Field[float | None] = Field()
    base_rate: Field[float | None] = Field()
    """The learning rate that the schedule scales."""
    from_rewards: Field[bool] = Field(False)
    """The model learns from advantages, so that a gradient of 0 can be chance."""


@dataclass(frozen=True)
class Whereabouts:
    """What one process says of itself when the job may have stalled."""

    role: str
    """Empty for a process that runs the training loop. Any other works for such a one."""
    rank: int | None
    step: int | None
    steps: int | None
    phase: str
    silent: float
    """The seconds since it last moved."""
    limit: float
    """Up to so many are normal."""
    usual: float | None = None
    """The seconds that this phase usually takes in a step."""
    places: Sequence[str] = ()
    """Where it waits. An idle worker has none."""
    childs_place: str = ""
    """Where a process is that it has forked, such as a loader's worker."""
    is_in_a_collective: bool = False
    is_debugged: bool = False
    holds_the_gil: bool = False
    timeout: float | None = None
    """The process group's, if it has stood at one line for most of that time."""
    outstanding: int = 0
    """How many rollouts it waits for."""
    rows: Sequence[int] = ()
    """Their rows in the dataset, as far as those are known."""


class Stall(Event):
    """Nothing has moved in any process of the job for too long."""

    processes: Field[Sequence[Whereabouts]] = Field()
    """The one that has noticed comes first."""
    unheard: Field[Sequence[int]] = Field(())
    """The ranks that have not answered."""


class OutOfMemory(Event):
    """An allocation has failed."""

    device: Field[str] = Field()
    """It is "GPU" or "host"."""
    number: Field[int | None] = Field()
    """That of the step under way."""
    steps: Field[int | None] = Field()
    phase: Field[str] = Field()
    place: Field[str] = Field("")
    process: Field[str] = Field("")
    """The rank or the worker in which it has failed, where the job has several."""
    tokens: Field[int | None] = Field()
    """Those of the largest micro-batch that was under way, with its padding."""
    fitted: Field[int | None] = Field()
    """Those of the largest one that has come through this phase."""
    in_use: Field[Sequence[Sequence[int]]] = Field(())
    """After some numbers of steps, that number and the bytes that were in use on the device."""
    is_retried: Field[bool] = Field(False)
    """The framework catches the exception, and goes on with a smaller batch."""


class SavePlan(Event):
    """When the framework's own command saves, where no script can save afterwards."""

    last_step: Field[int] = Field()
    """That at which the epochs end."""
    planned_steps: Field[int] = Field()
    """The framework makes its last save at this step, if it gets there."""
    save_every: Field[int | None] = Field()
    resumed_step: Field[int] = Field(0)


class Checkpoint(Event):
    """What loading a folder in the usual way would give, beside the trained model. Tensors go by their names."""

    name: Field[str] = Field("")
    """That of the folder. It is empty before the first step, where a loss can be foreseen."""
    role: Field[str] = Field("")
    trained: Field[int | None] = Field()
    """How many trained tensors were looked for. None if only the files were checked."""
    files: Field[int] = Field(0)
    torn: Field[Sequence[str]] = Field(())
    """The files that are cut short, or that an index names and the folder lacks."""
    is_empty: Field[bool] = Field(False)
    """It holds no tensor at all."""
    is_an_adapter: Field[bool] = Field(False)
    missing: Field[Sequence[str]] = Field(())
    misnamed: Field[Sequence[str]] = Field(())
    """These are saved under a name that the loader will not ask for."""
    partial: Field[Sequence[str]] = Field(())
    """These are saved with fewer values than they have."""
    stale: Field[Sequence[str]] = Field(())
    """Most of a sample of the tensors have other values in the file, and these are they."""
    embedding_rows: Field[tuple[int, int] | None] = Field()
    """How many the model has and how many a loaded one would have, if tokens lie between the two."""
    is_untied: Field[bool] = Field(False)
    """The output layer has values of its own, and loading would replace them with the embedding's."""
    unsound_ranks: Field[int] = Field(0)
    """How many other ranks have found fault with their own parts."""
    last_sound: Field[str] = Field("")
    """The name of an earlier checkpoint that rotation may be kept from."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return ("checkpoints",) if self.name else ()


class Resume(Event):
    """A run goes on from a checkpoint. Each place gives the fields that show there."""

    name: Field[str] = Field("")
    torn: Field[Sequence[str]] = Field(())
    newest_whole: Field[str] = Field("")
    """The path of the newest checkpoint beside it that has no torn file."""
    not_loaded: Field[Sequence[str]] = Field(())
    """The trained tensors that have not got their values from it."""
    trained: Field[int] = Field(0)
    unused_name: Field[str] = Field("")
    """That of a tensor in the file for which the model has no place."""
    was_not_found: Field[bool] = Field(False)
    """The framework has found nothing to load, and the folder holds checkpoints."""
    is_not_read: Field[bool] = Field(False)
    """The user has named it in a setting that the trainer does not read."""
    asked_rate: Field[float | None] = Field()
    used_rate: Field[float | None] = Field()
    """Both are base rates, which the schedule scales."""
    lacks_optimizer: Field[bool] = Field(False)
    skipped_rows: Field[int] = Field(0)
    repeated_rows: Field[int] = Field(0)
    is_estimated: Field[bool] = Field(False)
    """Those numbers are the expected ones, as the rows come in a new random order."""
    why_elsewhere: Field[Reason] = Field()
    """Why the run has another place in the data."""
    resumed_step: Field[int] = Field(0)
    last_step: Field[int | None] = Field()
    """That of the run as it is now set up."""
    was_finished: Field[bool] = Field(False)
    """The checkpoint is the last one of a run with that same end."""


def _misspelt(kind: type[Event], name: str) -> str:
    import difflib

    nearest = difflib.get_close_matches(name, kind._fields, n=1, cutoff=0.5)
    return f"{kind.__name__} has no field {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")
