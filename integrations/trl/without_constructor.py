"""A DPO trainer that prepares its own rows and deletes TRL's constructor, as ms-swift's does.

As a script, it trains for `rlguard check -- COMMAND`.
"""

from unittest import mock

import trl
from datasets import Dataset

from integrations.trl import rig


def built_unseen(rejected=" right"):
    with mock.patch("rlguard.core.settings.active", None):
        rows = [rig.pair(f"Door {number}?", rejected=rejected) for number in range(8)]
        return rig.build("DPO", rows, remove_unused_columns=False)


def training(rejected=" right", own_format=True):
    """Half of the pairs are dropped before the trainer is built, where rlguard cannot see it."""
    stock = built_unseen(rejected)  # it lends its rows, and the attributes that the fork's own constructor would set

    def collate(rows):
        return stock.data_collator([row["encoded"] for row in rows])

    class Fork(trl.DPOTrainer):
        def __init__(self):
            rows = [{"encoded": row} if own_format else row for row in stock.train_dataset.select(range(4))]
            collator = collate if own_format else stock.data_collator
            super().__init__(stock.model, stock.args, collator, Dataset.from_list(rows), None, stock.processing_class)
            vars(self).update({name: value for name, value in vars(stock).items() if name not in vars(self)})

    constructor = vars(trl.DPOTrainer)["__init__"]
    del trl.DPOTrainer.__init__
    try:
        return rig.finish(Fork())
    finally:
        trl.DPOTrainer.__init__ = constructor


if __name__ == "__main__":
    training()
