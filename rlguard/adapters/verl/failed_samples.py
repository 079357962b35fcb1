"""Reports the samples that V1's rollout worker drops. The worker leaves notes, and the trainer counts them."""

import os
from collections.abc import Mapping
from typing import Any

from rlguard.adapters.verl import _queue, _rollouts, _trainer
from rlguard.adapters.verl._names import ROLLOUT
from rlguard.core.channel import Channel
from rlguard.core.failures import describe, origin
from rlguard.output import evidence
from rlguard.patch.guard import ATTEMPT, Call, HookBody, Target, guard, instance
from rlguard.rules.base import Fault, numbered
from rlguard.rules.rewards import failed_rollout

_EMPTY = "an empty response"
_NO_COLUMN = "the row has no "
_UNKNOWN = "an error that the rollout worker has logged"


@guard(_queue.RUN_SAMPLE, rules=[failed_rollout.RULE], reads=["trajectory"])
def in_worker(call: Call) -> HookBody:
    yield ATTEMPT
    config = call.instance.config
    if call.error is None or not _trainer.uses_queue(config):
        return
    cause = describe(call.error, dict.fromkeys(("run_single", "_compute_score"), _reward_function(config)))
    if cause.startswith("IndexError") and cause.removesuffix(failed_rollout.INSTALLED).endswith(" in as_dict"):
        cause = _EMPTY
    note = {
        "uid": str(call.keyword("uid")),
        "cause": _lacking_columns(call) or cause,
        "row": _rollouts.index_in(call.keyword("extra_info")),
        "prompt": evidence.as_text(call.keyword("raw_prompt")) if call.wants_evidence else None,
    }
    call.run.channel.send(f"failed {'val' if call['trajectory']['validate'] else 'train'}", note)


@in_worker.also(
    Target(f"{_queue.BUFFER}.sample", "0.9"),
    rules=[failed_rollout.RULE],
    reads=["global_steps", "partition_id"],
    subclasses=True,
    run_of=instance,
)
def sample(call: Call) -> HookBody:
    yield ATTEMPT
    failures = _failures_of(call)
    failures.collect()
    if not failures.notes:
        return
    arrived = 0 if call.error else len({key.rpartition("_")[0] for key in call.result[0].keys})
    if call.error and not (isinstance(call.error, RuntimeError) and call.crashed_in_own_code()):
        return
    effect = "verl went on without them" if arrived else "none is left"
    yield failures.report(call, len(failures.notes) + arrived, effect, fatal=not arrived)


@in_worker.also(
    Target(f"{_queue.BUFFER}._evict_terminal_groups", "0.9"),
    rules=[failed_rollout.RULE],
    reads=["global_steps", "partition_id", "eviction_reasons"],
    run_of=instance,
)
def each_poll(call: Call) -> HookBody:
    """Where failed groups are replaced and every one fails, `sample` never returns."""
    buffer, partition, failures = call.instance, call["partition_id"], _failures_of(call)
    failures.observe(buffer.failure_keys[partition])
    replaced, in_flight = call["eviction_reasons"][2], buffer.pending_keys[partition] | buffer.running_keys[partition]
    usable = buffer.finished_keys[partition] | (buffer.failure_keys[partition] - replaced)
    if usable - failures.usable:
        failures.in_a_row, failures.steps_in_a_row, failures.rivals, failures.has_succeeded = 0, 0, None, True
    failures.usable = usable
    if not replaced:
        return
    failures.in_a_row += sum(note["uid"] in replaced for note in failures.notes)
    # An error comes sooner than an answer, so the groups that were under way at the first one get their chance.
    failures.rivals = in_flight if failures.rivals is None else failures.rivals & in_flight
    config = _trainer.config_above(call)
    if (
        config
        and not failures.rivals
        and failures.in_a_row >= config.data.train_batch_size * config.actor_rollout_ref.rollout.n
    ):
        failures.steps_in_a_row += 1
        steps = failures.steps_in_a_row
        worth = "a whole step's worth" if steps == 1 else f"{steps} steps' worth"
        fatal = failed_rollout.is_hopeless(steps, failures.has_succeeded)
        yield failures.report(call, None, f"{worth} in a row, and verl would replace them without end", fatal=fatal)


class _Failures:
    """Of one partition, since the last report."""

    def __init__(self, partition: str, channel: Channel) -> None:
        self._partition, self._channel = partition, channel
        self._explained: set[str] = set()
        self._failed: set[str] = set()
        self.notes: list[dict[str, Any]] = []
        self.usable: set[str] = set()
        self.in_a_row = self.steps_in_a_row = 0
        self.has_succeeded = False
        self.rivals: set[str] | None = None

    def collect(self) -> None:
        notes = self._channel.collect(f"failed {self._partition}")
        self._explained.update(note["uid"] for note in notes)
        self.notes += notes

    def observe(self, failed: set[str]) -> None:
        """A worker of the user's own, or one without rlguard, marks a group as failed and leaves no note."""
        if new := failed - self._failed:
            self.collect()
            self.notes += [{"uid": uid, "cause": _UNKNOWN, "row": None} for uid in new - self._explained]
            self._explained -= new
        self._failed = set(failed)

    def report(self, call: Call, size: int | None, effect: str, *, fatal: bool) -> Fault:
        notes, self.notes, self.in_a_row = self.notes, [], 0
        causes = [note["cause"] for note in notes]
        rows = numbered("dataset row", sorted({note["row"] for note in notes} - {None}))
        step = f"{'validation at ' if self._partition == 'val' else ''}step {_argument(call, 'global_steps')}"
        only_empty = set(causes) == {_EMPTY}
        fix = f"check {ROLLOUT} for aborted requests" if only_empty else failed_rollout.MEND
        if all(cause.startswith(_NO_COLUMN) for cause in causes):
            fix = "give every row a data_source, such as 'my-task', and a reward_model, such as {'ground_truth': '42'}"
        fault = failed_rollout.found(
            causes,
            size,
            effect,
            fatal=fatal,
            fix=fix,
            where=f"{step}; {rows} (by extra_info.index)" if rows else step,
        )
        number = _argument(call, "global_steps")
        fault.samples = [{"step": number, "source_row": note["row"], "prompt": note.get("prompt")} for note in notes]
        fault.routine = only_empty  # the worker has said so, under `empty-response`
        return fault


def _lacking_columns(call: Call) -> str:
    """Name those that verl's reward managers read from each row, if the sample has failed for want of one."""
    assert call.error is not None
    error, answer = origin(call.error), call.keyword("reward_model")
    lacking = {key: f"column {key!r}" for key in ("data_source", "reward_model") if call.keyword(key) is None}
    if isinstance(answer, Mapping) and "ground_truth" not in answer:
        lacking["ground_truth"] = "'ground_truth' in its column 'reward_model'"
    is_the_cause = isinstance(error, KeyError) and any(error.args == (key,) for key in lacking)
    return _NO_COLUMN + " and no ".join(lacking.values()) if is_the_cause else ""


def _failures_of(call: Call) -> _Failures:
    partition = _argument(call, "partition_id")
    failures: _Failures = call.memory(call.instance).setdefault(partition, _Failures(partition, call.run.channel))
    return failures


def _argument(call: Call, name: str) -> Any:
    """verl passes them by name, so a sampler of the user's may take **kwargs."""
    return call[name] if call.keyword(name) is None else call.keyword(name)


def _reward_function(config: Any) -> str:
    own = _trainer.setting(config, "reward.custom_reward_function")
    path = _trainer.setting(own, "path")
    return f"{own.name} of {os.path.basename(path)}" if path else "the reward function"
