"""A user's script for `rlguard check -- COMMAND`. It saves whenever it can."""

import atexit
import os
import signal
import sys
from pathlib import Path

from integrations.trl import rig
from integrations.trl.rig import LONG

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / f"{os.getpid()}.pid").touch()
    atexit.register((folder / "saved at exit").touch)
    signal.signal(signal.SIGTERM, lambda *_: (folder / "saved on a signal").touch())
    print("the script's own output")
    good = [rig.pair("Which \x1b[2Jway?", " left", " right")] * 8
    rows = [*good, rig.pair(chosen=" same", rejected=" same"), rig.pair("Which \x1b[2Jway?", " left" + LONG, " right")]
    saving = {"output_dir": str(folder / "out"), "save_strategy": "steps", "save_steps": 1}
    evals = {"eval_dataset": rig.Dataset.from_list(rows[-2:])}
    trainer = rig.build("DPO", rows, given=evals, max_length=32, max_steps=-1, num_train_epochs=2, **saving)
    try:
        trainer.train()
    finally:
        trainer.model.save_pretrained(folder / "out" / "final")
