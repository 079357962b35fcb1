"""A dataset of the user's own, for `data.custom_cls`."""

from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset


class Own(MultiTurnSFTDataset):
    def __getitem__(self, row):
        return super().__getitem__(row)
