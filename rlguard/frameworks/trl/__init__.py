"""Guards for TRL, and for copies of its trainers."""

from rlguard.frameworks._ranks import TorchPeers
from rlguard.frameworks.trl._origin import original_of
from rlguard.runtime.host import Copies, Host

HOST = Host(peers=TorchPeers(), copies=Copies("transformers.trainer:Trainer", original_of))
