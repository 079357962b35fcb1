"""`generator.batched=true` takes one turn of each episode, whether or not that ends it."""

from rlguard.adapters.skyrl._layout import both
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard, instance
from rlguard.rules.rewards import failed_rollout

_GENERATOR = "generators.skyrl_gym_generator:SkyRLGymGenerator"


@guard(*both(f"{_GENERATOR}.generate_batched"), rules=[failed_rollout.RULE], run_of=instance)
def one_turn(call: Call) -> HookBody:
    call.notes["done"] = []
    yield RUN
    done = call.notes["done"]
    if unfinished := done.count(False):
        yield failed_rollout.found(
            ["env.step returned done=False, and generator.batched=true takes no second turn"] * unfinished,
            len(done),
            "their episodes never end, and keep the first turn's reward",
            # With max_turns=1, one turn is what was asked for.
            fatal=unfinished == len(done) and call.instance.max_turns > 1,
            fix="set generator.batched=false" + (", or return done=True" if call.instance.max_turns == 1 else ""),
        )


@one_turn.also(*both(f"{_GENERATOR}._run_in_executor_if_available"), inner=True)
def environment_call(call: Call) -> HookBody:
    yield RUN
    if call.outer and isinstance(call.result, dict) and {"done", "reward"} <= call.result.keys():
        call.outer.notes["done"].append(bool(call.result["done"]))
