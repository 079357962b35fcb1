"""Two ranks train under torchrun, and rank 1 has a mishap in its fourth step. Arguments: the mishap, and a timeout."""

import datetime
import sys

import torch.distributed

from integrations import mishaps
from integrations.trl import rig

if __name__ == "__main__":
    rig.load("CausalLM")  # once the ranks have met, only the first would save it
    # On a CPU, accelerate does not pass ddp_timeout on.
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=int(sys.argv[2])))
    options = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    trainer = rig.build("SFT", [{"text": "Go left"}] * 32, max_steps=8, save_strategy="steps", save_steps=2, **options)
    with mishaps.in_pass(4, getattr(mishaps, sys.argv[1]), rank=1):
        trainer.train()
