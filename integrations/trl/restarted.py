"""One rank of a DPO job under torchrun. The arguments are a folder, and `restart` or `half guarded`.

In `restart`, rank 1 dies in the first attempt, and rank 0 waits as it would in NCCL. So only one node counts a restart.
"""

import json
import os
import sys
import time
from pathlib import Path

import rlguard


def clear_gloos_addresses(rank, folder):
    """gloo would connect to those of the first attempt. rlguard's keys stay."""
    import torch.distributed

    if rank == 0:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = torch.distributed.TCPStore(*address, is_master=False, wait_for_workers=False)
        for key in store.list_keys():
            if "rlguard" not in key:
                store.delete_key(key)
        (folder / "cleared").touch()
    while not (folder / "cleared").exists():
        time.sleep(0.1)


if __name__ == "__main__":
    folder, case, rank = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
    if case == "restart" or rank == 0:
        rlguard.install(log_dir=folder / "logs")
    from transformers import TrainerCallback

    from integrations.trl import rig
    from rlguard.adapters.torch import _progress
    from rlguard.core import policy

    # Any wait for an answer that cannot come would outlast the test.
    policy.PATIENCE = _progress._PATIENCE = 3600.0
    started = folder / f"started {rank}"
    dies = case == "restart" and not started.exists()
    if started.exists():
        clear_gloos_addresses(rank, folder)
    started.touch()

    class Dies(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if dies and state.global_step == 2:
                os._exit(1) if rank else time.sleep(3600)

    pairs = [rig.pair(f"Door {row}?", rejected=" left" if row % 2 else " right") for row in range(32)]
    run = rig.training("DPO", pairs, given={"callbacks": [Dies()]}, ddp_backend="gloo", **rig.ONE_EPOCH)()
    outcome = {"rows": run.rows, "steps": run.steps, "restarts": os.environ["TORCHELASTIC_RESTART_COUNT"]}
    (folder / f"{rank}.json").write_text(json.dumps(outcome))
