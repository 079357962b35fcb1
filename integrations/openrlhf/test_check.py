"""`rlguard check`: its input formats, options and refusals."""

import csv
import io
import json

import pytest
from datasets import Dataset, DatasetDict

from integrations import proof
from integrations.checking import check, counts, write_jsonl
from integrations.openrlhf.rig import LONG, pair
from integrations.proof import chat
from rlguard.preflight import survey

CUT = pair("Caf\u00e9?", LONG + " left", LONG + " right")
ROWS = [pair(), CUT, pair('Up,\n"or" down?'), CUT, pair()]
BOM = "\ufeff"


def as_csv(line_end):
    text = io.StringIO()
    writer = csv.DictWriter(text, ROWS[0], lineterminator=line_end)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
TEXTS = {
    "plain.jsonl": "\n".join(LINES),
    "From Windows [v2].JSONL": BOM + "\r\n" + "\r\n\r\n".join(LINES) + "\r\n\r\n",
    "lines.json": "\n".join(LINES),
    "array.json": json.dumps(ROWS, indent=1),
    "windows array.Json": BOM + json.dumps(ROWS, indent=1, ensure_ascii=False).replace("\n", "\r\n"),
    "padded array.json": "\n\n" + json.dumps(ROWS, indent=1) + "\n\n",
    "plain.csv": as_csv("\n"),
    "From Excel.CSV": BOM + as_csv("\r\n\r\n"),
}
SAVERS = {
    "my rows.PARQUET": lambda table, path: table.to_parquet(path),
    "saved": lambda table, path: table.save_to_disk(path),
    "saved splits": lambda table, path: DatasetDict(test=table.select([0]), train=table).save_to_disk(path),
}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", [*TEXTS, *SAVERS])
def test_every_format_gives_the_same_result_and_is_left_as_it_was(tmp_path, capfd, name):
    if name in TEXTS:
        (tmp_path / name).write_bytes(TEXTS[name].encode())
    else:
        SAVERS[name](Dataset.from_list(ROWS), str(tmp_path / name))
    before = snapshot(tmp_path)
    result = counts(capfd, tmp_path / name, "openrlhf-dpo", 32)
    assert (result["usable"], result["lost"], result["examples"]) == (
        3,
        {"identical-pair": 2},
        {"identical-pair": [1, 3]},
    )
    assert snapshot(tmp_path) == before


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", ROWS)


def test_the_text_report(data, capfd):
    code, out, err = check(capfd, data, "openrlhf-rm", "128,32,256")
    assert (code, err) == (0, "")
    assert "      32        3  [############........]  60.0%      0  2 identical-pair\n" in out
    assert "at 32, identical-pair: 1, 3\n" in out
    assert out.endswith("keeps 99% whole is 128.\n")


@pytest.mark.parametrize(("limit", "code"), [("40%", 0), ("39.9%", 1)])
def test_max_loss(data, capfd, limit, code):
    assert check(capfd, data, "openrlhf-rm", 32, "--max-loss", limit)[0] == code


def test_shards_and_samples_keep_the_files_row_numbers(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(survey, "SHARD", 4)
    rows = [pair(LONG)] * 4 + [CUT] * 4 + [pair(chosen=None), pair(LONG), CUT, pair()]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    result = counts(capfd, path, "openrlhf-dpo", 32)
    assert result["usable"] == 1
    assert result["examples"] == {
        "dropped-rows": [0, 1, 2, 3, 9],
        "identical-pair": [4, 5, 6, 7, 10],
        "malformed-row": [8],
    }

    first, again = (check(capfd, path, "openrlhf-dpo", 32, "--sample", "6", "--json")[1] for _ in range(2))
    assert first == again
    assert (first["rows"], first["total_rows"], first["sampled"]) == (6, 12, True)
    assert all(set(found) <= set(result["examples"][rule]) for rule, found in first["results"][0]["examples"].items())
    assert "a sample of 6 of 12 rows" in check(capfd, path, "openrlhf-dpo", 32, "--sample", "6")[1]


def test_the_variables_change_nothing_and_no_record_is_written(data, capfd, monkeypatch, tmp_path):
    for name, value in {
        "RLGUARD": "0",
        "RLGUARD_RULES": "identical-pair=off",
        "RLGUARD_LOG_DIR": tmp_path / "l",
    }.items():
        monkeypatch.setenv(name, str(value))
    assert counts(capfd, data, "openrlhf-rm", 32)["usable"] == 3
    assert not (tmp_path / "l").exists()


CHATS = [{"chosen": chat("Hi", "a"), "rejected": chat("Hi", "b")}]


@pytest.mark.parametrize(
    ("rows", "flags", "tokenizer", "cause"),
    [
        ([{"good": "a", "bad": "b"}], [], None, "no column 'chosen'; it has 'good', 'bad'"),
        ([{"Prompt": "?", "PROMPT": "!", "chosen": "a", "rejected": "b"}], [], None, "either could be 'prompt'"),
        ([pair(chosen={"from": "gpt", "value": "a"})], [], None, "rename the keys 'from' and 'value'"),
        (ROWS, ["--text-key", "chosen2"], None, "does not apply"),
        (CHATS, [], None, "pass --chat-template"),
        (CHATS, ["--chat-template"], "distilbert/distilgpt2", "has no chat template"),
        ([pair(chosen={"value": "a"})], [], None, "'chosen' has the type dict"),
        ([], [], None, "is empty"),
    ],
)
def test_refusals_are_one_line(tmp_path, capfd, rows, flags, tokenizer, cause):
    folder = tokenizer and proof.tokenizer_folder(tokenizer)
    code, out, err = check(capfd, write_jsonl(tmp_path / "d.jsonl", rows), "openrlhf-rm", 32, *flags, tokenizer=folder)
    (line,) = err.splitlines()
    assert (code, out) == (2, "")
    assert cause in line


def test_a_file_that_is_cut_off(tmp_path, capfd):
    (tmp_path / "d.jsonl").write_text("\n".join(LINES)[:-9])
    code, _, err = check(capfd, tmp_path / "d.jsonl", "openrlhf-rm", 32)
    assert (code, len(err.splitlines())) == (2, 1)


@pytest.mark.long_tail
@pytest.mark.processes
def test_the_real_command_prints_only_json(tmp_path):
    arguments = [
        "--for",
        "openrlhf-rm",
        "--tokenizer",
        proof.tokenizer_folder(),
        "--max-length",
        "64",
        "--chat-template",
    ]
    done = proof.python("-m", "rlguard", "check", write_jsonl(tmp_path / "d.jsonl", CHATS), *arguments, "--json")
    assert json.loads(done.stdout)["results"][0]["usable"] == 1
