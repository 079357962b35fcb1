"""gloo in NCCL's place. verl would ask for the backend "cpu:gloo,cpu:gloo", but it keeps a group that exists."""

import os

import torch.distributed

if "WG_BACKEND" in os.environ:  # only a training worker has it
    torch.distributed.init_process_group("gloo")
