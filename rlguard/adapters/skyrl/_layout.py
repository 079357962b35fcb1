"""Names targets under both of SkyRL's package names, and tells what a release's trainer insists on."""

import sys
from typing import Any

from rlguard.patch.call import Call
from rlguard.patch.targets import Target

PACKAGES = ("skyrl", "skyrl_train")
REWARD_SOURCE = "the environment's step() or the generator"
ENGINE = "the inference engine or the generator"
RESUMES = {
    "start_from_weights": "give an export of that run as trainer.policy.model.path, and set trainer.resume_mode=none",
    "more_steps": "trainer.epochs",
}


def both(path: str, skyrl_train_since: str = "0.3") -> tuple[Target, Target]:
    return Target(f"skyrl.train.{path}", "0.1"), Target(f"skyrl_train.{path}", skyrl_train_since)


def backend(path: str) -> tuple[Target, Target]:
    return Target(f"skyrl.backends.skyrl_train.{path}", "0.1"), Target(f"skyrl_train.{path}", "0.3")


AGENT_LOOP = both("generators.skyrl_gym_generator:SkyRLGymGenerator.agent_loop")


def module(call: Call, name: str) -> Any:
    """Return one of SkyRL's modules, or None unless it has been imported."""
    return sys.modules.get(f"{'skyrl.train' if call.target.package == 'skyrl' else 'skyrl_train'}.{name}")


def asserts_whole_batches(call: Call) -> bool:
    """From skyrl 0.2.0, a step asserts that it has train_batch_size distinct prompts."""
    return hasattr(module(call, "trainer"), "compute_prompt_mini_batch_boundaries")
