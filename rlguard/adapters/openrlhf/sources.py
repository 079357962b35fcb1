"""Keeps each dataset's table as it was given, for the evidence."""

from rlguard.adapters.datasets import _sources
from rlguard.events import EVAL_SET
from rlguard.patch.call import Call
from rlguard.patch.guard import guard
from rlguard.patch.targets import Target


@guard(
    "openrlhf.datasets.reward_dataset:RewardDataset.__init__",
    "openrlhf.datasets.sft_dataset:SFTDataset.__init__",
    "openrlhf.datasets.prompts_dataset:PromptDataset.__init__",
    Target("openrlhf.datasets.unpaired_preference_dataset:UnpairedPreferenceDataset.__init__", through="0.8.11"),
    reads=["dataset"],
)
def given(call: Call) -> None:
    if call.wants_evidence:
        call.run_of(call.instance).sources.update(dict.fromkeys(("", EVAL_SET), _sources.table(call["dataset"])))
