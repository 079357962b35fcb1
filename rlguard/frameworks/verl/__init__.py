"""Guards for verl."""

from rlguard.frameworks.verl._trainer import swallowed_by
from rlguard.runtime.host import Host

HOST = Host(swallowed_by=swallowed_by)
