"""Works out what `from_pretrained` would make of a folder, and compares that with the model that was trained."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from rlguard.adapters.torch import _files, _inventory
from rlguard.adapters.torch._files import Stored, Unreadable
from rlguard.adapters.torch._inventory import Live
from rlguard.adapters.transformers import _adapters, _embeddings, _vocabulary
from rlguard.core import signals
from rlguard.patch import releases
from rlguard.patch.call import Call

_WHOLE_MODELS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
"""Both are in the order in which the loader looks for them."""
_TRAINERS_OWN = re.compile(r"(optimizer|scheduler|scaler|rng_state|training_args|pytorch_model|adapter_model).*")


def files_in(folder: str) -> list[str]:
    """Return the files of weights that a load would read, and an index before its shards."""
    present = _files.listed(folder)
    first = next((name for name in (*_ADAPTERS, *_WHOLE_MODELS) if name in present), None)
    if first is None:  # the index is written last
        shards = sorted(name for name in present if re.fullmatch(r"model-\d+-of-\d+\.safetensors", name))
        return [_WHOLE_MODELS[1], *shards] if shards else []
    return [first, *_files.shards_of(folder, first)] if first.endswith(".json") else [first]


def adapter_folders(folder: str, model: Any) -> dict[str, str]:
    """Return where each adapter's file lies. Any but the default one has a folder of its own."""
    found: dict[str, str] = {}
    for adapter in _adapters.configs_of(model):
        places = [os.path.join(folder, adapter), *([folder] if adapter == "default" or not found else [])]
        if place := next((each for each in places if set(files_in(each)[:1]) & set(_ADAPTERS)), None):
            found[adapter] = place
    return found


def inspect_export(call: Call, folder: str, model: Any, tokenizer: Any = None) -> dict[str, Any] | None:
    """Return the fields of its Checkpoint, or None if it cannot be read. The summary then has the reason."""
    try:
        return inspect(folder, model, tokenizer) or {"is_empty": True}
    except _files.Unreadable as why:
        reason = f"the saved model is not compared with the trained one, as {why}"
        call.run.coverage.cannot_watch(type(call.instance), reason, "checkpoints", is_usual=True)
        return None


def inspect(
    folder: str, model: Any, tokenizer: Any = None, changed_buffers: Collection[str] = ()
) -> dict[str, Any] | None:
    """Return the fields of a Checkpoint, or None if the folder has no file of weights. It may raise Unreadable."""
    adapters = adapter_folders(folder, model)
    files = {place: files_in(place) for place in adapters.values() or [folder]}
    if not any(files.values()):
        return None
    torn = [os.path.join(place, name) for place, names in files.items() for name in _files.torn(place, names)]
    if torn:
        return {"torn": [os.path.relpath(path, folder) for path in torn]}
    live = _inventory.of(model, changed_buffers)
    with contextlib.ExitStack() as opened:
        stored = {place: _tensors(place, names, opened) for place, names in files.items()}
        if adapters:
            fields = _of_adapters(live, {name: stored[place] for name, place in adapters.items()}, model)
        else:
            fields = _of_a_whole_model(live, stored[folder], model, folder)
        if fields["missing"]:
            fields["missing"] = _not_in_other_files(fields["missing"], folder, files.get(folder, []), opened)
    names = [name for each in stored.values() for name in each]
    return fields | {"embedding_rows": _lost_rows(model, tokenizer, names if adapters else None)}


def _tensors(folder: str, names: Sequence[str], opened: contextlib.ExitStack) -> dict[str, Stored]:
    files = (_files.tensors_in(os.path.join(folder, name), opened) for name in names if not name.endswith(".json"))
    return {name: each for file in files for name, each in file.items()}


def _of_a_whole_model(live: list[Live], stored: dict[str, Stored], model: Any, folder: str) -> dict[str, Any]:
    fields, absent = _inventory.compare(live, stored)
    adapters = list(_adapters.configs_of(model))
    if adapters and any(_adapters.owner_of(each, adapters) for each in absent) and not fields["is_empty"]:
        raise Unreadable("it holds a whole model, into which the adapter may have been merged")
    if not os.path.exists(os.path.join(folder, "config.json")):  # the user's own code will load it, wrappers and all
        fields["misnamed"] = []
    head, is_untied = _head_of_its_own(live, model)
    if head in absent:  # a sharded model may hold a tied tensor twice
        absent.remove(head)
    else:
        is_untied = is_untied and not releases.is_at_least("transformers", "5")  # from then on, the file decides
    return fields | {"missing": _inventory.unaccounted(absent, live, stored), "is_untied": is_untied}


def _of_adapters(live: list[Live], files: dict[str, dict[str, Stored]], model: Any) -> dict[str, Any]:
    configs = _adapters.configs_of(model)
    fields: dict[str, Any] = {"trained": sum(each.is_trained for each in live), "is_an_adapter": True}
    fields |= {"is_empty": False, "misnamed": [], "partial": [], "stale": [], "missing": []}
    beside = [each for each in live if each.is_trained and not _adapters.owner_of(each, list(configs))]
    for adapter, config in configs.items():
        own = [each for each in live if each.is_trained and _adapters.owner_of(each, list(configs)) == adapter]
        stored = files.get(adapter, {})
        found, absent = _inventory.compare([*own, *beside], stored, _adapters.key_for(adapter))
        beside = [each for each in beside if each in absent]
        if str(config.peft_type).endswith(".LORA"):  # the other methods prune, share and rename their tensors
            fields["missing"] += [each.name for each in absent if each not in beside]
            for name in ("misnamed", "partial", "stale"):
                fields[name] += found[name]
        fields["is_empty"] |= bool(own) and adapter in files and not any(each.size for each in stored.values())
    return fields | {"missing": [*fields["missing"], *(each.name for each in beside)]}


def _not_in_other_files(missing: list[str], folder: str, read: list[str], opened: contextlib.ExitStack) -> list[str]:
    """A script may save the rest in a file of its own, which it also loads."""
    others = [name for name in _files.listed(folder) if name not in read and not _TRAINERS_OWN.fullmatch(name)]
    if pickles := [name for name in others if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]:
        raise Unreadable(f"some trained tensors may be in {pickles[0]}, which rlguard does not unpickle")
    extras = [name for name in others if name.endswith(".safetensors") and not _files.torn(folder, [name])]
    ends = tuple(f".{_inventory.plain(name)}" for name in _tensors(folder, extras, opened))
    return [name for name in missing if not f".{name}".endswith(ends)]


def _head_of_its_own(live: list[Live], model: Any) -> tuple[Live | None, bool]:
    """Return the output layer if it is a tensor apart though the config ties it, and whether its values differ."""
    inner = _embeddings.innermost(model)
    if inner is None or not getattr(inner.config, "tie_word_embeddings", False):
        return None, False
    with signals.suppress(AttributeError, NotImplementedError, StopIteration):
        layers = (inner.get_output_embeddings(), inner.get_input_embeddings())
        head, table = (next(each for each in live if each.tensor is layer.weight) for layer in layers)
        if head is not table:
            return head, head.is_trained and bool(_inventory.differ(*map(_inventory.sample_of, (head, table))))
    heads = (each for each in live if each.tensor is None and each.name.endswith("lm_head.weight"))
    return next(heads, None), False


def _lost_rows(model: Any, processor: Any, in_the_adapter: list[str] | None) -> tuple[int, int] | None:
    """Return the embedding's rows, and the fewer that a loaded model would have, if tokens need the difference."""
    inner, tokenizer = _embeddings.innermost(model), _vocabulary.tokenizer_in(processor)
    if inner is None or tokenizer is None or not (rows := _embeddings.size(inner)):
        return None
    config = vars(inner.config)
    loaded = config.get("vocab_size") if "vision_config" not in config else None
    if in_the_adapter is not None:
        if any(re.search(r"embed|wte", name) and "lora_" not in name for name in in_the_adapter):
            return None
        base = next(iter(_adapters.configs_of(model).values())).base_model_name_or_path
        with signals.suppress(OSError, ValueError, TypeError), open(os.path.join(base, "config.json"), "rb") as file:
            loaded = loaded and json.load(file).get("vocab_size")
    return (rows, loaded) if type(loaded) is int and loaded < min(rows, len(tokenizer)) else None
