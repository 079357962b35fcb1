"""Guards for TRL, and for copies of its trainers."""

from rlguard.adapters.torch._ranks import PEERS, roll_call
from rlguard.adapters.trl._origin import original_of
from rlguard.core.host import Copies, Host

HOST = Host(peers=PEERS, copies=Copies("transformers.trainer:Trainer", original_of))
ROLL_CALL = roll_call("trl")
