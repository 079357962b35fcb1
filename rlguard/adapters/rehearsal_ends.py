"""Ends a process of `rlguard check -- COMMAND` before it can train, save or submit anything.

They are patched apart from the guards, so that they hold also if the command switches rlguard off.
"""

import functools
import re
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rlguard.core import rehearsal
from rlguard.patch.watch import ImportWatch

_BACKWARD, _OPTIMIZERS = "torch.autograd:backward", "torch.optim.optimizer"
_SKYRL_TRAINERS = ("skyrl.train.trainer:RayPPOTrainer", "skyrl_train.trainer:RayPPOTrainer")
_OPENRLHF_STRATEGY = "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy"
_ENDINGS: dict[str, rehearsal.Ending] = {
    **{f"{trainer}.train_critic_and_policy": "step" for trainer in _SKYRL_TRAINERS},
    **{f"{trainer}.{method}": "save" for trainer in _SKYRL_TRAINERS for method in ("save_checkpoints", "save_models")},
    "transformers.trainer:Trainer.save_model": "save",
    "transformers.trainer:Trainer._save_checkpoint": "save",
    f"{_OPENRLHF_STRATEGY}.save_model": "save",
    f"{_OPENRLHF_STRATEGY}.save_ckpt": "save",
    # A job that is handed to a cluster would train there for real.
    "ray.dashboard.modules.job.sdk:JobSubmissionClient.__init__": "submit",
}
_ALLOCATING = re.compile(r"init\w*_optim|dummy_step")
"""torch, DeepSpeed and Megatron take an empty step to make an optimizer's state, as when they load a checkpoint."""


def arm() -> None:
    modules = {path.partition(":")[0] for path in (_BACKWARD, _OPTIMIZERS, *_ENDINGS)}
    sys.meta_path.insert(0, ImportWatch(modules, lambda _: None, _attach))


def _attach(module: ModuleType, name: str) -> None:
    if name == _OPTIMIZERS:
        module.register_optimizer_step_pre_hook(_before_optimizer_step)
    elif _BACKWARD.startswith(f"{name}:"):  # a pass before any trainer may be part of the model's set-up
        _put_before(module, _BACKWARD, lambda: rehearsal.end("step") if rehearsal.has_seen_a_trainer() else None)
    for path, reason in _ENDINGS.items():
        if path.startswith(f"{name}:"):
            _put_before(module, path, functools.partial(rehearsal.end, reason))


def _before_optimizer_step(*_: object) -> None:
    if not any(_ALLOCATING.search(frame.f_code.co_name) for frame, _ in traceback.walk_stack(sys._getframe())):
        rehearsal.end("step")


def _put_before(module: ModuleType, path: str, action: Callable[[], None]) -> None:
    *owners, name = path.partition(":")[2].split(".")
    owner: Any = functools.reduce(getattr, owners, module)
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def ending(*args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        setattr(owner, name, ending)
