"""Imports the real torchvision beside a CPU build of torch, whose compiled kernels it cannot load."""

import importlib
import os
import sys

import torch

for _name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

_here, _path = os.path.dirname(os.path.dirname(__file__)), sys.path
sys.path = [each for each in _path if each != _here]
del sys.modules[__name__]
try:
    importlib.import_module(__name__)
finally:
    sys.path = _path
