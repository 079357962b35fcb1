"""Keeps each dataset's table as it was given, for the evidence."""

from rlguard.adapters.datasets import _sources
from rlguard.patch.call import Call
from rlguard.patch.guard import HookBody, guard
from rlguard.patch.targets import Target
from rlguard.rules.base import EVAL_SET


@guard(
    "openrlhf.datasets.reward_dataset:RewardDataset.__init__",
    "openrlhf.datasets.sft_dataset:SFTDataset.__init__",
    "openrlhf.datasets.prompts_dataset:PromptDataset.__init__",
    Target("openrlhf.datasets.unpaired_preference_dataset:UnpairedPreferenceDataset.__init__", None),
    reads=["dataset"],
)
def given(call: Call) -> HookBody:
    if call.wants_evidence:
        call.keep_sources(call.instance, dict.fromkeys(("", EVAL_SET), _sources.table(call["dataset"])))
    yield None
