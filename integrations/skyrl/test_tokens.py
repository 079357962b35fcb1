"""The first rollouts, and both forms of `rlguard check`."""

import pytest

from integrations import checking, proof
from integrations.proof import chat, prove
from integrations.skyrl.rig import VERSION, training


def test_prompts_with_two_bos():
    def double(output):
        output["prompt_token_ids"] = [[proof.tokenizer().bos_token_id, *ids] for ids in output["prompt_token_ids"]]

    prove(training(rows=2, edit=double), "doubled-bos", "warn", "prompts in a batch", "dataset rows 0, 1")


def test_check_counts_what_the_filter_drops(tmp_path, capfd):
    rows = [{"prompt": prompt} for prompt in (chat("Door?"), chat(" over the time" * 30), None)]
    result = checking.counts(capfd, checking.write_jsonl(tmp_path / "d.jsonl", rows), "skyrl", 64)
    assert (result["whole"], result["examples"]) == (1, {"dropped-rows": [1], "malformed-row": [2]})
    proof.PROVED.add("malformed-row")


@pytest.mark.processes
@proof.needs(VERSION >= (0, 2), "dispatch through which the workers stand in")
def test_check_ends_a_run_before_its_first_step():
    script = "from integrations.skyrl import workers; workers.training(2)(); print('trained')"
    done, outcome = checking.command("-c", script)
    assert (done.returncode, outcome["rows"], outcome["lost"], outcome["steps"]) == (0, 2, {}, 1)
    assert checking.taught(outcome) and "trained" not in done.stderr
