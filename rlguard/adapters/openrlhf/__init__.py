"""Guards for OpenRLHF."""

from rlguard.adapters.ray._mailbox import RayBoard
from rlguard.adapters.torch._ranks import PEERS, roll_call
from rlguard.core.host import Host

HOST = Host(peers=PEERS, board=RayBoard())
ROLL_CALL = roll_call("openrlhf")
