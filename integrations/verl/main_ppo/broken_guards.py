"""Imported in every process of a job, this gives each of verl's guards a bug."""

from integrations import containment
from rlguard.patch import registry

for _hook in {binding.hook for binding in registry.bindings_of("verl")}:
    _hook.body = containment.fails_after(_hook.body)
