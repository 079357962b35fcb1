"""Guards for SkyRL."""

from rlguard.adapters.ray._mailbox import RayBoard
from rlguard.adapters.torch._ranks import PEERS, roll_call
from rlguard.core.host import Host

HOST = Host(peers=PEERS, board=RayBoard())
ROLL_CALL, OLDER_ROLL_CALL = roll_call("skyrl"), roll_call("skyrl_train")
