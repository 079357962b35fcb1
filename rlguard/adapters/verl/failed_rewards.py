"""Reports the errors of a reward function that a reward manager catches and scores as 0."""

from rlguard.adapters.verl import _rollouts, _trainer
from rlguard.adapters.verl._names import REWARD_FUNCTION
from rlguard.core import failures
from rlguard.patch.guard import ATTEMPT, RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.rewards import failed_rollout

RULES = [failed_rollout.RULE]
_LIMITED = "verl.experimental.reward_loop.reward_manager.limited:RateLimitedRewardManager"
_PRIME = "verl.workers.reward_manager.prime"
_ZERO = "verl put a reward of 0 in its place"


@guard(
    Target(f"{_LIMITED}.run_single", "0.7.1"), rules=RULES, reads=["data"], run_of=instance, source=_rollouts.in_data
)
def rate_limited(call: Call) -> HookBody:
    yield RUN
    manager, memory, cause = call.instance, call.memory(call.instance), call.notes.get("cause")
    memory["in a row"] = in_a_row = memory.get("in a row", 0) + 1 if cause else 0
    if not cause:
        memory["has succeeded"] = True
        return
    sizes = [
        _trainer.setting(manager.config, name) for name in ("data.train_batch_size", "actor_rollout_ref.rollout.n")
    ]
    # A worker sees only its own share of a step.
    steps = in_a_row // (sizes[0] * sizes[1]) if all(sizes) else 0
    fatal = failed_rollout.is_hopeless(steps, "has succeeded" in memory)
    worth = "a whole step's worth" if steps == 1 else f"{steps} steps' worth"
    effect = f"so did the {in_a_row - 1} before it, which makes {worth}" if fatal else _ZERO
    yield failed_rollout.found([cause], None, effect, fatal=fatal)


@rate_limited.also(Target(f"{_LIMITED}._compute_reward", "0.7.1"), inner=True)
def attempt(call: Call) -> HookBody:
    notes = call.outer.notes if call.outer else {}
    # At the timeout this call is cancelled, and the hook never goes on.
    notes["cause"] = f"{REWARD_FUNCTION} gave no answer within reward.timeout={call.instance.timeout:g} s"
    yield ATTEMPT
    if call.error is not None:
        notes["cause"] = failures.describe(call.error, {"_compute_reward": REWARD_FUNCTION})
    else:
        unreadable = isinstance(call.result, dict) and "score" not in call.result
        notes["cause"] = f"{REWARD_FUNCTION} returned a dict without 'score'" if unreadable else ""


@guard(f"{_PRIME}:PrimeRewardManager.verify", rules=RULES, reads=["data"], run_of=instance)
def prime(call: Call) -> HookBody:
    """It catches whatever is raised below it, so this is the place to stop."""
    call.notes["causes"] = []
    yield RUN
    size, causes = len(call["data"]), call.notes["causes"]
    memory = call.memory(None)  # validation has a manager of its own
    memory["in a row"] = memory.get("in a row", 0) + 1 if len(causes) == size else 0
    memory["has succeeded"] = memory.get("has succeeded") or len(causes) < size
    if causes:
        fatal = size > 1 and failed_rollout.is_hopeless(memory["in a row"], memory["has succeeded"])
        fix = f"return a number from {REWARD_FUNCTION} on every path"
        yield failed_rollout.found(causes, size, "verl gave them a reward of 0", fatal=fatal, fix=fix)


@prime.also(f"{_PRIME}:parallel_compute_score_async", reads=["completions"], inner=True)
def all_scores(call: Call) -> HookBody:
    yield ATTEMPT
    if call.outer and call.error is not None:
        call.outer.notes["causes"] = [failures.describe(call.error)] * len(call["completions"])


@prime.also(f"{_PRIME}:single_compute_score", inner=True)
def one_score(call: Call) -> HookBody:
    yield RUN
    if call.outer and call.result is None:
        call.outer.notes["causes"].append(f"{REWARD_FUNCTION} returned None, or raised an error that verl has printed")
