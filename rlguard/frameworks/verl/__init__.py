"""Guards for verl."""

from rlguard.frameworks._mailbox import RayBoard
from rlguard.frameworks._ranks import TorchPeers
from rlguard.runtime.host import Host

HOST = Host(peers=TorchPeers(), board=RayBoard())
