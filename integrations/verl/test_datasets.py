import pytest
from verl.trainer.ppo import ray_trainer

from integrations import checking, proof
from integrations.proof import chat, needs, prove, untouched
from integrations.verl import rig
from integrations.verl.rig import VERSION

SHORT, LONG = {"prompt": chat("Hi")}, {"prompt": chat("word " * 99)}
BROKEN = {"prompt": chat(None)}
SWALLOWS_ERRORS = VERSION >= (0, 6)


def loading(rows, *args, **settings):
    return lambda: len(rig.dataset(rows, *args, **settings))


def test_a_healthy_dataset():
    assert untouched(loading([SHORT] * 3)) == 3
    assert untouched(loading([SHORT, SHORT], filter_overlong_prompts=False)) == 2


@pytest.mark.parametrize("workers", [{}, {"filter_overlong_prompts_workers": 2}])
def test_long_prompts(workers):
    action = loading([LONG, SHORT, LONG], **workers)
    assert prove(action, "dropped-rows", "warn", "2 of 3", "rows 0, 2", "data.max_prompt_length=64").bare == 1


def test_only_long_prompts():
    assert prove(loading([LONG] * 2), "empty-dataset", "raise", "data.max_prompt_length").bare == 0


def test_a_wrong_prompt_key():
    rule = "empty-dataset" if SWALLOWS_ERRORS else "malformed-row"
    shown = prove(
        loading([SHORT] * 4, prompt_key="question"), rule, "raise", "'question'", "'prompt'", "data.prompt_key"
    )
    assert shown.bare == 0 if SWALLOWS_ERRORS else shown.bare.is_a(KeyError)


def test_broken_rows_are_counted_apart_from_long_ones():
    action = loading([SHORT, BROKEN, LONG, BROKEN])
    if SWALLOWS_ERRORS:
        prove(
            action, "dropped-rows", "warn", "in 2, 'prompt' has a message with no 'content'", "in 1, the prompt is too"
        )
    else:
        prove(action, "malformed-row", "raise", "rows 1, 3")


@needs(SWALLOWS_ERRORS, "filter that swallows errors")
def test_a_tokenizer_without_a_chat_template():
    action = loading([SHORT] * 2, proof.tokenizer("distilbert/distilgpt2"))
    assert prove(action, "empty-dataset", "raise", "no chat template").bare == 0


def test_null_extra_info():
    def read():
        return rig.dataset([SHORT | {"extra_info": info} for info in ({"index": 5}, None)])[1]["index"]

    if VERSION >= (0, 6):
        proof.fixed_upstream(read, "malformed-row for a null extra_info")
    else:
        assert prove(read, "malformed-row", "raise", "'extra_info' is null", "row 1").bare.is_a(AttributeError)


def test_a_null_prompt_with_the_filter_off():
    def read():
        return rig.dataset([SHORT, {"prompt": None}], filter_overlong_prompts=False)[1]

    assert isinstance(prove(read, "malformed-row", "raise", "'prompt' is null", "row 1").bare, proof.Crash)


def test_a_text_prompt_with_the_filter_off():
    action = loading([{"prompt": "Hi"}] * 2, filter_overlong_prompts=False)
    assert prove(action, "malformed-row", "raise", "'prompt'", "[{'role': 'user'").bare == 2


def test_iteration_to_the_end_is_no_fault():
    assert untouched(lambda: len(list(rig.dataset([SHORT] * 2)))) == 2


def trainer_without_workers(base, rows, *overrides):
    concrete = type("Trainer", (base,), {})
    concrete.__abstractmethods__ = frozenset()
    trainer = object.__new__(concrete)
    files = f"data.train_files={rig.parquet([SHORT] * rows)}", f"data.val_files={rig.parquet([SHORT])}"
    trainer.config = rig.config(*files, "data.train_batch_size=4", "++data.dataloader_num_workers=0", *overrides)
    trainer.tokenizer, trainer.processor = proof.tokenizer(), None
    return trainer


def older_trainer(rows):
    trainer = trainer_without_workers(ray_trainer.RayPPOTrainer, rows)
    trainer._create_dataloader(None, None, None, None)
    return len(trainer.train_dataloader)


def v1_trainer(rows, *overrides):
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    trainer = trainer_without_workers(PPOTrainer, rows, *overrides)
    trainer.trainer_mode, trainer.parameter_sync_step = "sync", 1
    trainer._init_dataloader()
    return trainer.steps_per_epoch


def test_fewer_rows_than_a_batch():
    shown = prove(lambda: older_trainer(3), "zero-steps", "raise", "3 rows", "needs 4", "data.train_batch_size")
    assert shown.bare.is_a(AssertionError)
    assert untouched(lambda: older_trainer(5)) == 1


@needs(VERSION >= (0, 9), "V1 trainer")
def test_fewer_rows_than_a_batch_in_v1():
    assert prove(lambda: v1_trainer(3), "zero-steps", "raise", "3 rows", "needs 4").bare == 0
    assert untouched(lambda: v1_trainer(3, "trainer.val_only=true")) == 0
    assert untouched(lambda: v1_trainer(4)) == 1


def test_check_counts_what_a_real_run_loses(tmp_path, capfd):
    rows = [{"prompt": chat("word " * 6 * number)} for number in range(12)]
    result = checking.counts(capfd, checking.write_jsonl(tmp_path / "d.jsonl", [BROKEN, *rows]), "verl", 64)
    kept = loading(rows)()
    assert 0 < result["usable"] == kept < 12
    broken = {"dropped-rows": 13 - kept} if SWALLOWS_ERRORS else {"dropped-rows": 12 - kept, "malformed-row": 1}
    assert result["lost"] == broken
    assert kept + 1 in result["examples"]["dropped-rows"]
