import math
from collections.abc import Mapping

from rlguard.rules.base import Fault, Rule, counted

RULE = Rule(
    "batch-stride",
    "raise",
    "steps",
    summary="The batch size does not fit the data-parallel layout",
    problem="SkyRL keeps a multiple of lcm(dp) / gcd(lcm(dp), n) prompts from each batch, where dp are the "
    "data-parallel sizes of the policy, critic and reference, and n is the number of samples per prompt. "
    "Its own validation accepts batch sizes that this cuts short, or to nothing.",
    harm="The run dies after start-up in a metrics function or on a bare assertion, or skips prompts in every step.",
    response="Stops before any rollout if no prompt would be left, or if the loss is certain to crash the step. "
    "Otherwise warns. The fully async trainer never cuts a batch, and is left alone.",
    advice="Use the batch size that the message gives, or change the GPU counts or the samples per prompt.",
    reports=("https://github.com/NovaSky-AI/SkyRL/issues/1609",),
)


def stride_of(dp_sizes: Mapping[str, int], samples: int) -> int:
    shards = math.lcm(*dp_sizes.values())
    return shards // math.gcd(shards, samples)


def check(
    prompts: int, dp_sizes: Mapping[str, int], samples: int, *, loss_is_fatal: bool, settings: tuple[str, str, str]
) -> Fault | None:
    """`settings` names the batch size, the mini-batch size and the samples per prompt."""
    stride = stride_of(dp_sizes, samples)
    lost = prompts % stride
    if not lost:
        return None
    kept = prompts - lost
    nearest = kept if kept and lost <= stride - lost else kept + stride
    sizes = ", ".join(f"{model} dp {size}" for model, size in dp_sizes.items())
    crash = ", which fails an assertion after generation" if kept and loss_is_fatal else ""
    batch_setting, mini_batch_setting, samples_setting = settings
    return Fault(
        RULE,
        what=f"a batch of {counted(prompts, 'prompt')} is cut to {kept}{crash}",
        cause=f"with {sizes} and {samples_setting}={samples}, only a multiple of the stride {stride} is kept",
        fix=f"set {batch_setting}={nearest}, and {mini_batch_setting} to that or a divisor of it",
        details={"prompts": prompts, "kept": kept, "stride": stride, "nearest": nearest, "dp": dict(dp_sizes)},
        default="raise" if loss_is_fatal or not kept else "warn",
    )
