"""Keeps each dataset's table as it was given, for the evidence."""

from rlguard.frameworks import _sources
from rlguard.rules.base import EVAL_SET
from rlguard.runtime.call import Call
from rlguard.runtime.guard import Steps, guard
from rlguard.runtime.targets import Target


@guard(
    "openrlhf.datasets.reward_dataset:RewardDataset.__init__",
    "openrlhf.datasets.sft_dataset:SFTDataset.__init__",
    "openrlhf.datasets.prompts_dataset:PromptDataset.__init__",
    Target("openrlhf.datasets.unpaired_preference_dataset:UnpairedPreferenceDataset.__init__", None),
    reads=["dataset"],
)
def given(call: Call) -> Steps:
    if call.wants_evidence:
        call.keep_sources(call.instance, dict.fromkeys(("", EVAL_SET), _sources.table(call["dataset"])))
    yield None
