from collections.abc import Iterator

from rlguard.events import Checkpoint, Reason
from rlguard.rules.base import Fault, Rule, Verified, counted, listing
from rlguard.rules.repairs import Remedy, Request

RULE = Rule(
    "bad-checkpoint",
    "warn",
    "checkpoints",
    "A checkpoint would not load as the model that was trained",
    lossless=True,
    is_one_finding=True,
)
_GATHER = "save through the trainer, on every rank, so that the shards are gathered first"


@RULE.on(Checkpoint)
def check(checkpoint: Checkpoint) -> Iterator[Fault | Verified]:
    if (found := flaw(checkpoint)) is None:
        if checkpoint.name and checkpoint.trained != 0:  # merging an adapter freezes all
            yield Verified(_what_it_holds(checkpoint), checkpoint.role)
        return
    kind, what, reason = found
    sound = checkpoint.last_sound
    yield Verified("", checkpoint.role)
    yield Fault(
        RULE,
        what=f"{checkpoint.name or 'each checkpoint'} {what}",
        cause=reason.cause,
        fix=reason.fix,
        details={"kind": kind, "checkpoint": checkpoint.name or None},
        default="fix" if sound else "warn",
        repair=Request(Remedy.SPARE, (), f"rotation spares {sound} until a newer one is sound") if sound else None,
        variant=f"{checkpoint.role} {kind} {sound}",
    )


def flaw(checkpoint: Checkpoint) -> tuple[str, str, Reason] | None:
    """Return the kind of the worst one, what to say of the checkpoint, and the reason. None if it is sound."""
    of_all = f"of the {counted(checkpoint.trained or 0, 'trained tensor')}"
    gather = checkpoint.names.get("gather", _GATHER)
    if torn := checkpoint.torn:
        cause = f"{listing(torn)} {'is' if len(torn) == 1 else 'are'} cut short or missing"
        return "torn", "is torn", Reason(cause, "check the free space and the quota, and what else writes there")
    if checkpoint.is_empty:
        return "empty", "holds no weights", Reason("the save has written no tensor", gather)
    if partial := checkpoint.partial:
        cause = f"the file has fewer values than the model for {listing(partial)}"
        return "partial", f"holds only a part of {len(partial)} {of_all}", Reason(cause, gather)
    if misnamed := checkpoint.misnamed:
        cause = f"a wrapper is part of the name, as in {misnamed[0]}, so loading leaves these at random values"
        fix = "compile in place with module.compile(), or take the wrappers off before the save"
        return "misnamed", f"holds {len(misnamed)} {of_all} under names that will not be loaded", Reason(cause, fix)
    if missing := checkpoint.missing:
        verb = "lacks" if checkpoint.name else "will lack"
        return "missing", f"{verb} {len(missing)} {of_all}", _why_missing(checkpoint)
    if rows := checkpoint.embedding_rows:
        cause = f"the model's embedding has {rows[0]} rows, and a loaded one would have {rows[1]}"
        fix = "resize with model.resize_token_embeddings(), and beside an adapter save with save_embedding_layers=True"
        return "vocabulary", "has no embedding for the last tokens", Reason(cause, fix)
    if checkpoint.is_untied:
        cause = "the output layer has values of its own, and the config says tie_word_embeddings"
        fix = "set model.config.tie_word_embeddings = False"
        return "untied", "would load with the embedding in the place of its output layer", Reason(cause, fix)
    if stale := checkpoint.stale:
        cause = f"the file that will be loaded has other values than the model, as in {stale[0]}"
        return "stale", "holds another model", Reason(cause, "save into a folder that holds no earlier model")
    if ranks := checkpoint.unsound_ranks:
        cause = f"the parts of {counted(ranks, 'other rank')} are not sound"
        return "elsewhere", "is not whole", Reason(cause, "see what those ranks report")
    return None


def _why_missing(checkpoint: Checkpoint) -> Reason:
    names = listing(checkpoint.missing)
    if not checkpoint.is_an_adapter:
        return Reason(f"no file has {names}", "save the model's whole state dict")
    fix = checkpoint.names.get("save_beside", "list their modules in modules_to_save of the adapter's config")
    return Reason(f"only the adapter is saved, and it does not include {names}", f"{fix}, or freeze them")


def _what_it_holds(checkpoint: Checkpoint) -> str:
    if checkpoint.trained is None:
        return f"{checkpoint.name} has no torn file among the {checkpoint.files} that were checked"
    return f"{checkpoint.name} holds all {counted(checkpoint.trained, 'trained tensor')}"
