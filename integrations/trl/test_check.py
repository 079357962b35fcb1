"""`rlguard check` for TRL: its targets, and a real script."""

import sys
from pathlib import Path

import pytest

from integrations import checking, proof, vocabularies
from integrations.checking import check, counts, write_jsonl
from integrations.proof import chat
from integrations.trl.rig import LONG, VERSION, pair

SCRIPT = ("-m", "integrations.trl.checked_script")


def test_the_recommended_length_leaves_the_answers_whole(tmp_path, capfd):
    rows = [{"messages": chat("Which way?", "Left" + " on" * 10 * number)} for number in range(4)]
    longest = len(
        proof.tokenizer()(proof.tokenizer().apply_chat_template(rows[-1]["messages"], tokenize=False)).input_ids
    )
    data = write_jsonl(tmp_path / "d.jsonl", rows)
    code, outcome, _ = check(capfd, data, "trl-sft", f"16,{longest - 1},{longest}", "--json", "--max-loss", "0%")
    assert [(each["usable"], each["cut"], each["whole"]) for each in outcome["results"]] == [
        (4, 4, 0),
        (4, 1, 3),
        (4, 0, 4),
    ]
    assert (code, outcome["recommended_max_length"], outcome["results"][1]["cut_examples"]) == (0, longest, [3])
    assert check(capfd, data, "trl-sft", 16, "--json")[1]["recommended_max_length"] is None


def test_plain_text_is_counted_too(tmp_path, capfd):
    assert counts(capfd, write_jsonl(tmp_path / "d.jsonl", [{"text": "Go"}, {"text": LONG}]), "trl-sft", 8)["cut"] == 1


def test_kto(tmp_path, capfd):
    (tmp_path / "d.csv").write_text(
        f"prompt,completion,good\nWay?, left,True\nWay?,{LONG},0\nWay?,,1\n{LONG}, left,1\n"
    )
    unpaired = counts(capfd, tmp_path / "d.csv", "trl-kto", 32, "--label-key", "good")
    rows = [pair(), pair(rejected=LONG), pair(chosen=None), pair(LONG)]
    paired = counts(capfd, write_jsonl(tmp_path / "d.jsonl", rows), "trl-kto", 32)
    for result in (unpaired, paired):
        drops = VERSION >= (1, 10)
        assert result["examples"] == {"malformed-row": [2]} | ({"dropped-rows": [3]} if drops else {})
        assert result["cut_examples"] == ([1] if drops else [1, 3])


def test_grpo(tmp_path, capfd):
    rows = [{"prompt": chat("Way?")}, {"prompt": chat(LONG)}, {"prompt": None}]
    _, outcome, _ = check(capfd, write_jsonl(tmp_path / "d.jsonl", rows), "trl-grpo", 64, "--json")
    (result,), cuts = outcome["results"], VERSION < (0, 26)
    assert (result["examples"], result["cut_examples"]) == ({"malformed-row": [2]}, [1] * cuts)
    assert outcome["length_applies"] == cuts


def test_qwens_template_gives_no_warning(tmp_path, capfd):
    vocabularies.load("qwen3").save_pretrained(tmp_path)
    data = write_jsonl(tmp_path / "d.jsonl", [pair(chat("Way?"), chat("", "Left.")[1:], chat("", "Right.")[1:])])
    _, outcome, _ = check(capfd, data, "trl-dpo", 64, "--json", tokenizer=tmp_path)
    assert (outcome["warnings"], outcome["results"][0]["whole"]) == ([], 1)


def assert_nothing_is_left(folder, processes):
    pids = [path.stem for path in folder.glob("*.pid")]
    assert len(pids) == processes and not any(Path("/proc", pid).exists() for pid in pids)
    assert [path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".pid", ".jsonl")] == []


@pytest.mark.processes
def test_a_script_is_checked_and_saves_nothing(tmp_path):
    variables = {"RLGUARD_LOG_DIR": tmp_path / "logs"}
    done = proof.python("-m", "rlguard", "check", "--", sys.executable, *SCRIPT, tmp_path, variables=variables)
    assert done.returncode == 0, done.stderr
    assert "10 in, 1 lost (1 identical-pair), 1 cut\n" in done.stdout and "10, of 2 samples each\n" in done.stdout
    assert "rlguard[identical-pair]: 1 of 10" in done.stdout and "the script's own output" in done.stdout
    assert (done.stdout + done.stderr).count("rlguard[identical-pair]: 1 of 10") == 1
    assert "| Which \\x1b[2Jway?\n  LOSS " in done.stdout and "\x1b" not in done.stdout
    record = "".join(path.read_text() for path in tmp_path.glob("logs/*"))
    assert "identical-pair" in record and "Which" not in record
    assert_nothing_is_left(tmp_path, 1)


@pytest.mark.processes
@pytest.mark.long_tail
def test_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--max-restarts=3"]
    done, outcome = checking.command(
        *torchrun, f"--master-port={proof.free_port()}", *SCRIPT, tmp_path, options=["--max-loss=5%"]
    )
    assert (done.returncode, outcome["result"]) == (1, "ready") and "more than 5%" in done.stderr
    assert (outcome["rows"], outcome["lost"], outcome["steps"], outcome["batch_size"]) == (
        10,
        {"identical-pair": 1},
        6,
        4,
    )
    assert checking.taught(outcome).startswith(" left") and done.stderr.count("the script's own output") == 2
    assert_nothing_is_left(tmp_path, 2)


@pytest.mark.processes
@pytest.mark.long_tail
def test_a_rule_set_to_raise(tmp_path):
    done, outcome = checking.command(*SCRIPT, tmp_path, variables={"RLGUARD_RULES": "cut-text=raise"})
    assert (done.returncode, outcome["result"]) == (1, "stopped") and "cut-text would stop this run" in done.stderr
    assert_nothing_is_left(tmp_path, 1)


def test_a_sharegpt_file_is_told_how_to_convert(tmp_path, capfd):
    def said(who, text):
        return {"from": who, "value": text}

    raw = {"conversations": [said("human", "Way?")], "chosen": said("gpt", "Left."), "rejected": said("gpt", "Up.")}
    code, _, err = check(capfd, write_jsonl(tmp_path / "raw.jsonl", [raw]), "trl-dpo", 64)
    steps = ("each in a list", "'conversations' to 'prompt'", "to 'role' and 'content'", "to 'user' and 'assistant'")
    assert code == 2 and all(step in err for step in steps), err
    converted = pair(chat("Way?"), chat("", "Left.")[1:], chat("", "Up.")[1:])
    assert counts(capfd, write_jsonl(tmp_path / "d.jsonl", [converted]), "trl-dpo", 64)["whole"] == 1


def test_malformed_rows_among_others_come_with_their_fix(tmp_path, capfd):
    _, out, _ = check(capfd, write_jsonl(tmp_path / "d.jsonl", [pair(), pair(chosen=None)]), "trl-dpo", 64)
    assert "'chosen' is null\n      fix: mend or remove these rows\n" in out


def test_a_header_in_capitals(tmp_path, capfd):
    (tmp_path / "d.csv").write_text("Prompt;CHOSEN; Rejected \nWay?; left; up\nWay?; up; up\n")
    assert counts(capfd, tmp_path / "d.csv", "trl-dpo", 64)["examples"] == {"identical-pair": [1]}
