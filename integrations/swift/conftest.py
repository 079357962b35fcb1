import pytest

from integrations import tools


@pytest.fixture(autouse=True, scope="session")
def warmed_up():
    tools.warm_up("swift.pipelines.train", "swift.trainers.seq2seq_trainer", "swift.rlhf_trainers.grpo_trainer")
