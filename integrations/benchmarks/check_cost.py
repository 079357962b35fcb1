"""Measures `rlguard check FILE` for OpenRLHF against one batched tokenisation of the same text."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from integrations import checking, proof
from integrations.benchmarks import _pairs

TARGET = 2
SIDES = {"rm": ("chosen", "rejected"), "dpo": ("chosen", "rejected"), "sft": ("chosen",)}
TOKENISE = """
import json, sys, time, transformers
tokenizer, texts = transformers.AutoTokenizer.from_pretrained(sys.argv[1]), json.load(open(sys.argv[2]))
ready = time.process_time()
tokenizer(texts, add_special_tokens=False)
print(json.dumps([ready, time.process_time()]))
"""
CHECK = """
import json, sys, time, openrlhf.datasets, rlguard.cli
from transformers import AutoTokenizer
ready = time.process_time()
assert rlguard.cli.main(sys.argv[1:]) == 0
print(json.dumps([ready, time.process_time()]))
"""


def run(program, *arguments):
    """Return what a new process prints, and its CPU seconds with and without its start-up."""
    command, variables = [sys.executable, "-c", program, *map(str, arguments)], {"TOKENIZERS_PARALLELISM": "false"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
    printed, _, times = done.stdout.strip().rpartition("\n")
    ready, end = json.loads(times)
    return printed, end, end - ready


def measure(kind, rows):
    folder, tokenizer = Path(proof.SCRATCH.name), proof.tokenizer_folder(proof.SMOL)
    data = checking.write_jsonl(folder / "pairs.jsonl", [{side: row[side] for side in SIDES[kind]} for row in rows])
    chats = [row[side] for row in rows for side in SIDES[kind]]
    (folder / "texts.json").write_text(
        json.dumps(proof.tokenizer(proof.SMOL).apply_chat_template(chats, tokenize=False))
    )
    flags = ["--for", f"openrlhf-{kind}", "--tokenizer", tokenizer, "--max-length", 512, "--chat-template", "--json"]
    _, *bare = run(TOKENISE, tokenizer, folder / "texts.json")
    printed, *checked = run(CHECK, "check", data, *flags, *(["--input-key", "chosen"] if kind == "sft" else []))
    (counts,) = json.loads(printed)["results"]
    print(f"check --for openrlhf-{kind}, {len(rows)} rows: {counts['cut']} cut, lost {counts['lost']}")
    for way, own, base in zip(("with start-up", "without start-up"), checked, bare, strict=True):
        verdict = "ok" if own / base <= TARGET else "MISSED"
        print(f"  {way}: {own:.1f} s against {base:.1f} s, {own / base:.2f}x; target {TARGET}x: {verdict}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", nargs="?", help=_pairs.CHATS_HELP)
    parser.add_argument("--kind", choices=SIDES)
    args = parser.parse_args()
    if args.chats:
        pairs = _pairs.chats(args.chats, 3000)
    else:
        pairs = [{side: proof.chat(row["prompt"], row[side]) for side in SIDES["rm"]} for row in _pairs.generated(3000)]
    for kind in [args.kind] if args.kind else SIDES:
        measure(kind, pairs)
