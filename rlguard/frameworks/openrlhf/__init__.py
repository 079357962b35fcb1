"""Guards for OpenRLHF."""

from rlguard.frameworks._mailbox import RayBoard
from rlguard.frameworks._ranks import PEERS, roll_call
from rlguard.runtime.host import Host

HOST = Host(peers=PEERS, board=RayBoard())
ROLL_CALL = roll_call("openrlhf")
