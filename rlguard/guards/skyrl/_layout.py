"""SkyRL's two package names, and what a release's trainer insists on."""

import sys

from rlguard.runtime.call import Call
from rlguard.runtime.guard import Target

PACKAGES = ("skyrl", "skyrl_train")
REWARD_SOURCE = "the environment's step() or the generator"
ENGINE = "the inference engine or the generator"


def both(path: str) -> tuple[Target, Target]:
    return Target(f"skyrl.train.{path}", "0.1"), Target(f"skyrl_train.{path}", "0.3")


def asserts_whole_batches(call: Call) -> bool:
    """From skyrl 0.2.0, a step asserts that it has train_batch_size distinct prompts."""
    root = "skyrl.train" if call.binding.target.package == "skyrl" else "skyrl_train"
    return hasattr(sys.modules.get(f"{root}.trainer"), "compute_prompt_mini_batch_boundaries")
