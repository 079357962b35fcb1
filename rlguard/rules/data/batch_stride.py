import math
from collections.abc import Iterator, Mapping, Sequence

from rlguard.events import Division, Setup
from rlguard.rules.base import Fault, Rule, counted, listing

RULE = Rule("batch-stride", "raise", "steps", "The batch size does not fit the data-parallel layout")

_FURTHEST = 4096
"""How far from a size a better one is looked for."""


@RULE.on(Setup, needs=["divisions"])
def check_divisions(setup: Setup) -> Iterator[Fault]:
    sizes = setup.sizes
    for division in sorted(setup.divisions, key=lambda division: not division.fatal):
        if division.harm and _remainder(division, sizes):
            nearest = {name: values for name in division.adjustable if (values := _nearest(name, setup))}
            choices = [f"{name} to {' or '.join(map(str, values))}" for name, values in nearest.items()]
            yield Fault(
                RULE,
                what=f"{_product(division.dividend, sizes)} is not a multiple of {_product(division.divisor, sizes)}, "
                f"so {division.harm}",
                cause=f"{_spelled(division.dividend, sizes)} is divided by {_spelled(division.divisor, sizes)}",
                fix=f"set {', or '.join(choices)}"
                if choices
                else f"change {' and '.join(division.adjustable)} together",
                details={"nearest": nearest},
                default="raise" if division.fatal else "warn",
                variant=" ".join(division.dividend + division.divisor),
            )


def _nearest(name: str, setup: Setup) -> list[int]:
    """The next value below and the next above, with which every division that involves this size comes out even."""
    involved = [division for division in setup.divisions if name in division.dividend + division.divisor]
    now = setup.sizes[name]
    found = []
    for values in (range(now - 1, max(0, now - _FURTHEST), -1), range(now + 1, now + _FURTHEST)):
        for value in values:
            if not any(_remainder(division, {**setup.sizes, name: value}) for division in involved):
                found.append(value)
                break
    return found


def _remainder(division: Division, sizes: Mapping[str, int]) -> int:
    return _product(division.dividend, sizes) % _product(division.divisor, sizes)


def _product(names: Sequence[str], sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[name] for name in names)


def _spelled(names: Sequence[str], sizes: Mapping[str, int]) -> str:
    return " times ".join(f"{name}={sizes[name]}" for name in names)


def uneven_ranks(batch: str, rows: int, shares: Sequence[int], harm: str, cause: str, fix: str) -> Fault:
    return Fault(
        RULE,
        what=f"{batch} of {counted(rows, 'row')} gives the ranks {listing(shares, 8)} rows, so {harm}",
        cause=cause,
        fix=fix,
        details={"shares": list(shares[:20])},
        variant="uneven ranks",
    )


def token_budget(setting: str, budget: int, longest: int, lengths: str, *, ways: int, certain: bool) -> Fault | None:
    """Check that the longest sequence fits. `ways` is the number of GPUs over which it is spread."""
    if budget * ways >= longest:
        return None
    when = "after the first rollout" if certain else "once a sequence is that long"
    return Fault(
        RULE,
        what=f"a micro-batch holds {budget * ways} tokens and a sequence up to {longest}, so an assertion fails {when}",
        cause=f"{setting}={budget} is too small for {lengths}",
        fix=f"set {setting} to {math.ceil(longest / ways)} or more",
        default="raise" if certain else "warn",
        variant=setting,
    )


def stride_of(dp_sizes: Mapping[str, int], samples: int) -> int:
    shards = math.lcm(*dp_sizes.values())
    return shards // math.gcd(shards, samples)


def check(
    prompts: int, dp_sizes: Mapping[str, int], samples: int, *, loss_is_fatal: bool, settings: tuple[str, str, str]
) -> Fault | None:
    """Check SkyRL's stride. `settings` names the batch size, the mini-batch size and the samples per prompt."""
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
