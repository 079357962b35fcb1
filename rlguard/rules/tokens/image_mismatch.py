from collections.abc import Iterator, Sequence

from rlguard.events import Images, Reason
from rlguard.rules.base import Fault, Rule, counted, quoted

RULE = Rule("image-mismatch", "raise", "batches", "A row's image placeholders do not fit its images")


@RULE.on(Images, needs=["placeholders", "needed"])
def check(images: Images) -> Iterator[Fault]:
    counts = list(enumerate(zip(images.placeholders, images.needed, strict=True)))
    if rows := [row for row, (has, needs) in counts if has < needs]:
        yield _fault(images, rows, _why_too_few(images))
    if rows := [row for row, (has, needs) in counts if has > needs]:
        text = quoted([images.placeholder[1]])
        cause = f"the row writes more of them than it has images; {text} in its text counts as one"
        yield _fault(images, rows, Reason(cause, f"take {text} out of the text, and give each image one placeholder"))


@RULE.on(Images, needs=["sampled"])
def check_responses(images: Images) -> Iterator[Fault]:
    if rows := [row for row, count in enumerate(images.sampled) if count]:
        number, text = images.placeholder
        yield Fault(
            RULE,
            what=f"the policy has sampled an image placeholder in {counted(len(rows), 'response')}",
            cause=f"nothing keeps the engine from writing {quoted([text])}, and no image belongs to it",
            fix=images.names.get("suppress", "keep the engine from sampling the token {}").replace("{}", str(number)),
            rows=rows,
            default="raise" if images.is_fatal else "warn",
            variant="sampled",
        )


def _why_too_few(images: Images) -> Reason:
    if not images.limit:
        fix = images.names.get("place", "give each image one placeholder")
        return Reason("the row has an image for which its prompt has no placeholder", fix)
    setting = images.names.get("max_length", "the length limit")
    fix = images.names.get("no_limit", f"raise {setting}") + ", or use smaller images"
    return Reason(f"{setting}={images.limit} cuts off placeholders, and the images stay whole", fix)


def _fault(images: Images, rows: Sequence[int], reason: Reason) -> Fault:
    has, needs = images.placeholders[rows[0]], images.needed[rows[0]]
    if images.unit == "token":
        what = f"a row has {counted(has, 'image token')}, and its images need {needs}"
    else:
        what = f"a row has {counted(has, 'image placeholder')} for {counted(needs, 'image')}"
    others = f", and {len(rows) - 1} more of the batch are like it" if rows[1:] else ""
    default = "raise" if images.is_fatal else "warn"
    return Fault(RULE, what + others, *reason, rows=rows, default=default, variant=reason.cause)  # type: ignore[arg-type]
