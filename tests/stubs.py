"""A stub for every target of every real guard, so that the runtime's promises are tested on each."""

import importlib
from collections import defaultdict

from rlguard import supported
from rlguard.patch import registry
from rlguard.patch.guard import only_declares


def bindings_around(package):
    """Return the package's bindings, and those of each layer in which it has a target."""
    homes = {binding.target.home for binding in registry.bindings_of(package)} & supported.LAYERS.keys()
    return [binding for each in sorted({package, *homes}) for binding in registry.bindings_of(each)]


def wrapped_in(package):
    return [binding for binding in registry.bindings_of(package) if binding.hook.body is not only_declares]


def modules_for(package):
    parameters, variables = defaultdict(dict), defaultdict(set)
    for binding in bindings_around(package):
        parameters[binding.target.module, binding.target.attribute].update(dict.fromkeys(binding.hook.reads))
        variables[binding.target.module, binding.target.attribute].update(binding.hook.local_names)
    sources = defaultdict(lambda: defaultdict(list))
    for (module, attribute), names in parameters.items():
        owner, _, name = attribute.rpartition(".")
        listed = "".join(f"{each}=None, " for each in names)
        body = "".join(f"{each} = None; " for each in variables[module, attribute]) + "RAN.append(payload)"
        function = f"def {name}({'self, ' * bool(owner)}{listed}payload=None): {body}; return [payload]"
        sources[module][owner].append(function)
    modules = {package: ""}
    for module, owners in sources.items():
        blocks = [
            "\n    ".join([f"class {owner}:", *each]) if owner else "\n".join(each) for owner, each in owners.items()
        ]
        modules[module] = "\n".join(["RAN = []", *blocks])
    return modules


def import_all(package):
    importlib.import_module(package)
    return [importlib.import_module(name) for name in {each.target.module: 0 for each in registry.bindings_of(package)}]


def call(binding, payload):
    """Returns what the target returned, and the payloads with which its original ran."""
    module = importlib.import_module(binding.target.module)
    owner, _, name = binding.target.attribute.rpartition(".")
    holder = object.__new__(getattr(module, owner)) if owner else module
    module.RAN.clear()
    return getattr(holder, name)(payload=payload), list(module.RAN)
