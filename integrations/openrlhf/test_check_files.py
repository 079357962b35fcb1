"""`rlguard check`: several files, files that are easy to misread, and the files that it writes."""

import bz2
import csv
import gzip
import json
import lzma
import os

import pyarrow.parquet
import pytest

from integrations.checking import check, counts, write_jsonl
from integrations.openrlhf.rig import LONG, VERSION, pair
from rlguard.preflight import sorting

ROWS = [pair(f"Door {number}?", " up", " up" if number == 2 else " down") for number in range(6)]
HEADER = "prompt,chosen,rejected\n"


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows, delimiter=","):
    return "".join(delimiter.join(cells) + "\n" for cells in [list(ROWS[0]), *(row.values() for row in rows)])


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(
    ("files", "given"),
    [
        ({"d.jsonl.gz": gzip.compress(lines(ROWS).encode())}, ["d.jsonl.gz"]),
        ({"d.CSV.BZ2": bz2.compress(table(ROWS).encode())}, ["d.CSV.BZ2"]),
        ({"d.json.xz": lzma.compress(json.dumps(ROWS).encode())}, ["d.json.xz"]),
        ({"b.jsonl": lines(ROWS[:3]), "a.tsv": table(ROWS[3:], "\t")}, ["b.jsonl", "a.tsv", "b.jsonl"]),
        ({"p-0.jsonl": lines(ROWS[:1]), "p-1.jsonl": "", "p-2.jsonl": lines(ROWS[1:])}, ["p-*.jsonl"]),
        ({"a.jsonl": "", "b.jsonl": lines(ROWS)}, ["a.jsonl", "b.jsonl"]),
        ({"s/train_0.jsonl": lines(ROWS[:3]), "s/extra.jsonl": lines(ROWS[3:]), "s/notes.txt": "?"}, ["s"]),
        ({"s/a.JSONL": lines(ROWS[:3]), "s/more/b.csv": table(ROWS[3:]), "s/.cache/c.jsonl": "?"}, ["s"]),
        ({"s/train.jsonl": lines(ROWS), "s/test.jsonl": lines(ROWS[:1])}, ["s"]),
        ({"d.csv": f"\n{table(ROWS)},,\n , ,\n"}, ["d.csv"]),
        ({"d.csv": table([*ROWS[:5], pair("NA", "007", "None")])}, ["d.csv"]),
        ({"d.tsv": table([*ROWS[:4], pair('5" wide?'), pair(chosen='"two\tfields\nand ""lines"""')], "\t")}, ["d.tsv"]),
    ],
)
def test_the_same_rows_in_other_forms(tmp_path, capfd, files, given):
    put(tmp_path, files)
    result = counts(capfd, [tmp_path / name for name in given], "openrlhf-rm", 64)
    assert (result["usable"], result["examples"]) == (5, {"identical-pair": [2]})


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"d.jsonl": lines(ROWS[:2]) + "\n{oops\n" + lines(ROWS)}, "line 4: not valid JSON"),
        ({"d.jsonl": lines([*ROWS[:3], pair(chosen=42)])}, "line 4: 'chosen' is a number, and in line 1 it is text"),
        ({"d.json": json.dumps([pair(), pair(chosen=["a"])])}, "record 2: 'chosen' is a list"),
        ({"d.csv": HEADER + "a,b,c,x\n" * 2}, "line 2: the row has 4 fields, and the header has 3"),
        ({"d.csv": HEADER + 'a,"b\nb",c\na,b,c,\n'}, "line 4: the row has 4 fields"),
        ({"d.csv": "chosen,rejected;note\na,b;c\n"}, "can be read as separated by commas or by semicolons"),
        ({"d.csv": "Chosen,CHOSEN,rejected\na,b,c\n"}, "either could be 'chosen'"),
        ({"d.csv": "chosen,chosen,rejected\na,b,c\n"}, "line 1: the header names 'chosen' twice"),
        ({"d.csv": (HEADER + "caf\u00e9,b,c\n").encode("cp1252")}, "is not UTF-8"),
        (
            {"d.tsv": table([pair(chosen='"Open'), pair(), pair(chosen='shut"')], "\t")},
            "line 2: a quote opens a field that runs to line 4",
        ),
        ({"d.tsv": table([pair(), pair(chosen='"Hi" she said')], "\t")}, "line 3: a field opens with a quote"),
        ({"d.tsv": table([pair(chosen='"Open'), pair()], "\t")}, "line 2: a field opens with a quote"),
        ({"d.jsonl.gz": gzip.compress(lines(ROWS).encode())[:-20]}, "cannot read"),
        ({"s/a.jsonl": lines(ROWS), "s/b.jsonl": lines([{"chosen": "a"}])}, "b.jsonl has no column 'rejected'"),
        ({f"s/{name}.jsonl": lines(ROWS) for name in ("train", "test", "extra")}, "extra.jsonl belongs to none"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, capfd, files, cause):
    put(tmp_path, files)
    code, out, err = check(capfd, next(tmp_path.iterdir()), "openrlhf-rm", 64)
    assert (code, out, len(err.splitlines())) == (2, "", 1) and cause in err, err


SHOUTED = table(ROWS).replace(HEADER, 'Prompt, CHOSEN , "Rejected"\n')


@pytest.mark.parametrize(
    ("files", "needs"),
    [
        ({"d.csv": table(ROWS)}, None),
        ({"d.tsv": table(ROWS, "\t")}, None),
        ({"d.csv": table(ROWS, ";")}, "separate the fields by commas"),
        (
            {"d.csv": table([row | {"prompt": "Well, well, which?"} for row in ROWS], ";")},
            "separate the fields by commas",
        ),
        ({"d.csv": table(ROWS, "\t")}, "separate the fields by commas"),
        ({"d.csv": "sep=;\r\n" + table(ROWS, ";")}, "by commas; remove the line 'sep='"),
        ({"d.tsv": table(ROWS)}, "separate the fields by tabs"),
        ({"d.csv": SHOUTED}, "to 'chosen', 'rejected', 'prompt'"),
        ({"d.jsonl": lines(ROWS).replace("chosen", "Chosen")}, "rename the columns 'Chosen' to 'chosen'"),
        ({"a.csv": table(ROWS[:3]), "b.csv": table(ROWS[3:]).replace("prompt", "Prompt")}, "spell the header of"),
    ],
)
def test_files_as_people_save_them(tmp_path, capfd, files, needs):
    put(tmp_path / "in", files)
    flags = ["--keep", tmp_path / "kept.jsonl"]
    _, outcome, _ = check(capfd, tmp_path / "in", "openrlhf-rm", 64, "--json", *flags)
    assert (outcome["results"][0]["usable"], outcome["results"][0]["examples"]) == (5, {"identical-pair": [2]})
    assert needs in outcome["trainer_needs"] if needs else outcome["trainer_needs"] is None
    kept = [json.loads(line) for line in (tmp_path / "kept.jsonl").read_text().splitlines()]
    assert len(kept) == 5 and len({tuple(row) for row in kept}) == 1
    assert check(capfd, tmp_path / "in", "openrlhf-rm", 64)[1].count("before you train on it") == bool(needs)


def test_a_folders_other_files_are_listed(tmp_path, capfd):
    put(tmp_path, {"train.jsonl": lines(ROWS), "test.jsonl": lines(ROWS[:1]), "more.zip": "PK", "README.md": "?"})
    _, outcome, _ = check(capfd, tmp_path, "openrlhf-rm", 64, "--json", "--split", "test")
    assert (outcome["rows"], outcome["left_out"]) == (1, [str(tmp_path / name) for name in ("more.zip", "train.jsonl")])


def test_a_folder_in_a_format_that_only_datasets_reads(tmp_path, capfd):
    rows = pyarrow.Table.from_pylist(ROWS)
    with pyarrow.ipc.new_stream(str(tmp_path / "train.arrow"), rows.schema) as writer:
        writer.write_table(rows)
    assert counts(capfd, tmp_path, "openrlhf-rm", 64)["usable"] == 5


ODD = [
    '{"prompt":"caf\\u00e9?","chosen":" up","rejected":" down","seen":"2026-01-02","id":12345678901234567890}',
    json.dumps(pair(chosen="a", rejected="a", seen="2026-01-03")),
    json.dumps(pair(chosen=" left" + LONG, score=1.10)),
    json.dumps(pair(chosen=None, score=2)),
]


def test_kept_rows_are_the_lines_themselves(tmp_path, capfd):
    put(tmp_path, {"d.jsonl": "\ufeff" + "\r\n\r\n".join(ODD)})
    flags = ["--keep", tmp_path / "keep.jsonl", "--rejects", tmp_path / "rejects.json.gz", "--max-loss", "0%"]
    code, out, _ = check(capfd, tmp_path / "d.jsonl", "openrlhf-rm", 32, *flags)
    assert code == 1 and "Wrote 2 rows to" in out
    assert (tmp_path / "keep.jsonl").read_text() == f"{ODD[0]}\n{ODD[2]}\n"
    rules = {1: "identical-pair", 3: "malformed-row"}
    rejects = json.loads(gzip.decompress((tmp_path / "rejects.json.gz").read_bytes()))
    assert rejects == [json.loads(ODD[row]) | {"rlguard_rule": rule} for row, rule in rules.items()]


def test_a_csv_and_a_parquet_file_keep_their_cells(tmp_path, capfd):
    put(tmp_path, {"d.csv": 'prompt,chosen,rejected,id\n"Up,\nor?",NA,"""no""",007\nWay?,a,a,\n'})
    check(
        capfd, tmp_path / "d.csv", "openrlhf-rm", 32, "--keep", tmp_path / "k.tsv", "--rejects", tmp_path / "r.parquet"
    )
    with (tmp_path / "k.tsv").open(newline="") as kept:
        assert list(csv.DictReader(kept, delimiter="\t")) == [pair("Up,\nor?", "NA", '"no"', id="007")]
    rejected = [pair("Way?", "a", "a", id=None, rlguard_rule="identical-pair")]
    assert pyarrow.parquet.read_table(tmp_path / "r.parquet").to_pylist() == rejected
    check(capfd, tmp_path / "r.parquet", "openrlhf-rm", 32, "--rejects", tmp_path / "again.jsonl")
    assert (tmp_path / "again.jsonl").read_text() == lines(rejected)


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        ("s/d.jsonl", "--keep s/../s/d.jsonl", "is the input"),
        ("s/d.jsonl", "--rejects link.jsonl", "is the input"),
        ("s/d.jsonl", "--keep twin.jsonl", "is the input"),
        ("s", "--keep s/new.jsonl", "in its folder"),
        ("s", "--keep k.jsonl --rejects ./k.jsonl", "the same file"),
        ("s", "--keep k.csv", "could not hold"),
        ("s", "--keep gone/k.jsonl", "cannot write"),
        ("s", "--keep k.jsonl --sample 2", "no --sample"),
        ("s", "--keep k.jsonl --max-length 8,16", "one --max-length"),
    ],
)
def test_nothing_is_written_over_the_input_or_in_part(tmp_path, capfd, monkeypatch, data, flags, cause):
    monkeypatch.chdir(tmp_path)
    put(tmp_path, {"s/d.jsonl": lines(ROWS)})
    os.symlink("s/d.jsonl", "link.jsonl")
    os.link("s/d.jsonl", "twin.jsonl")
    before = sorted(tmp_path.rglob("*"))
    code, _, err = check(capfd, data, "openrlhf-rm", 32, *flags.split())
    assert code == 2 and cause in err, err
    assert sorted(tmp_path.rglob("*")) == before and (tmp_path / "s/d.jsonl").read_text() == lines(ROWS)


def test_a_full_disk_leaves_the_earlier_files(tmp_path, capfd, monkeypatch):
    put(tmp_path, {"d.jsonl": lines(ROWS), "k.jsonl": "earlier"})

    def full(stream, *_):
        stream.write(b"PAR1")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(sorting, "_write_parquet", full)
    flags = ["--keep", tmp_path / "k.jsonl", "--rejects", tmp_path / "r.parquet"]
    code, _, err = check(capfd, tmp_path / "d.jsonl", "openrlhf-rm", 32, *flags)
    assert code == 2 and "No space left" in err
    assert {path.name for path in tmp_path.iterdir()} == {"d.jsonl", "k.jsonl"}
    assert (tmp_path / "k.jsonl").read_text() == "earlier"


def test_the_prompts_of_the_rl_loop(tmp_path, capfd):
    data = write_jsonl(tmp_path / "d.jsonl", [{"input": text} for text in (" on" * 31, " on" * 32, LONG, None)])
    result = counts(capfd, data, "openrlhf-ppo", 32)
    # Later releases count the answer in the same limit, and leave it one token.
    assert result["cut_examples"] == ([1, 2] if VERSION >= (0, 9, 10) else [2])
    assert result["examples"] == {"malformed-row": [3]}


def test_every_long_row_is_counted(tmp_path, capfd):
    data = write_jsonl(tmp_path / "d.jsonl", [{"input": "Way?", "output": LONG}] * 300)
    assert counts(capfd, data, "openrlhf-sft", 32)["cut"] == 300
