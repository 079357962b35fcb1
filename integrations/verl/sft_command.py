"""`python -m` this under torchrun, with the arguments of verl's `sft_trainer`. It has main_ppo's stand-ins."""

import runpy
from unittest import mock

import torch.distributed

if __name__ == "__main__":
    # verl would ask for the backend "cpu:gloo,cpu:gloo".
    real = torch.distributed.init_process_group
    with mock.patch.object(torch.distributed, "init_process_group", lambda backend, **options: real("gloo", **options)):
        runpy.run_module("verl.trainer.sft_trainer", run_name="__main__", alter_sys=True)
