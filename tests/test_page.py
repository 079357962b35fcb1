"""`rlguard report --html`, read as a browser would parse it."""

import base64
import json
import os
import re
import shutil
import stat
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

import rlguard
from rlguard import Rollouts, Step, cli
from rlguard.core import past
from rlguard.events import Saved
from tests import toy
from tests.test_later_rules import FALLS, LEARNS, LOST, RISEN, batches, found, rivals

MARKUP = "</pre><script>alert(1)</script><img src=//x.invalid>$\\frac{{7*7}}\x1b[2J\u202e"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self._pieces = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self._pieces).split())
        self.top = self.text.partition("Curves")[0]

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "srcset", "href")]

    def handle_data(self, data):
        self._pieces += [data] if self.lasttag != "style" else []

    @property
    def pictures(self):
        return [base64.b64decode(link.partition(",")[2]).decode() for link in self.links if link.startswith("data:")]


def page_of(folder):
    rlguard.uninstall()
    assert cli.main(["report", str(folder), "--html", str(folder / "page.html")]) == 0
    return Page(folder / "page.html")


def with_saves(folder, *trainings, **settings):
    rlguard.install(log_dir=folder, **settings)
    for events in trainings:
        with rlguard.Run() as run:
            for event in events:
                run.emit(event)
                if event.step % 10 == 0:
                    (path := folder / f"checkpoint-{event.step}").mkdir(exist_ok=True)
                    past.trainings[-1].see_save(Saved(event.step, str(path)))
                    past.trainings[-1].position.checkpoint = event.step, str(path)
    return page_of(folder)


def edit(folder, change):
    """`change` gives the events that stand for one event of the record."""
    (file,) = folder.glob("*.jsonl")
    events = [each for line in file.read_text().splitlines() for each in change(json.loads(line))]
    file.write_text("".join(json.dumps(each) + "\n" for each in events))


def test_a_healthy_run_is_one_file_that_needs_nothing_else(tmp_path, capsys):
    page = with_saves(
        tmp_path, [each for event in batches(LEARNS) for each in (event, Step(step=event.step, gradient_norm=1))]
    )
    assert "The job finished after step 60" in page.top and "Guarded and clean" in page.top
    assert f"{tmp_path}/checkpoint-60 It is the last complete one. " in page.top and "Deepest cause" not in page.top
    assert "saved after steps 10, 20, 30, 40, 50, 60" in page.text and "training text" not in page.text
    assert "Where the time went" in page.text and "What was not" not in page.text
    assert all(link.startswith(("data:image/svg+xml", "#")) for link in page.links) and "script" not in page.tags
    assert len(page.pictures) == 2 * len(["reward", "gradient norm", "step time", "host memory"])
    assert all(ElementTree.fromstring(picture).tag.endswith("svg") for picture in page.pictures)
    printed = capsys.readouterr()
    assert not printed.out and printed.err.endswith(f"rlguard: wrote {tmp_path}/page.html\n")


def test_a_collapse_heads_the_page_with_the_checkpoint_from_before_it(tmp_path):
    flat = (Rollouts(step=step, rewards=[0, 0], groups="aa") for step in range(61, 101))
    page = with_saves(tmp_path, [*batches(LEARNS), *flat])
    assert "Deepest cause collapse" in page.top and "Fix Go back to" in page.top
    assert f"Checkpoint to use {tmp_path}/checkpoint-50 It is the last one from before the fall" in page.top
    assert "collapse , found in step 70" in page.text and "Follows from collapse" in page.text
    assert all(">1,2</text>" in picture for picture in page.pictures)
    shutil.rmtree(tmp_path / "checkpoint-50")
    assert "But it is no longer there" in page_of(tmp_path).top


def test_after_a_resume_from_before_the_fall_the_last_checkpoint_is_the_one(tmp_path):
    page = with_saves(tmp_path, batches(FALLS), batches([0.92] * 60, first=51))
    assert "checkpoint-110 It is the last complete one. The reward has come back from its fall" in page.top
    assert "resumed with step 51; grey is what the resume undid" in page.text


def test_a_checkpoint_from_after_a_fault_says_so(tmp_path):
    assert "saved after reward-conflict had been found" in with_saves(tmp_path, rivals({"a": LOST, "b": RISEN})).top


def test_what_has_stopped_the_run_is_deeper_than_an_earlier_warning(tmp_path):
    events = [*rivals({"a": LOST, "b": RISEN}), Rollouts(step=61, rewards=[float("nan"), 1], groups="aa")]
    with pytest.raises(rlguard.GuardError):
        found(events, log_dir=tmp_path, rules={"non-finite-reward": "raise"})
    top = page_of(tmp_path).top
    assert "stopped by the rule non-finite-reward" in top and "Deepest cause non-finite-reward" in top


def test_a_finding_is_not_passed_off_as_the_cause_of_a_crash(tmp_path):
    rlguard.install(log_dir=tmp_path)
    with pytest.raises(KeyError), rlguard.Run() as run:
        for event in batches(FALLS):
            run.emit(event)
        raise KeyError
    top = page_of(tmp_path).top
    assert "Main finding collapse" in top and "Nothing shows that this ended the job" in top


def test_a_skipped_step_is_marked(tmp_path):
    found([Step(step=step, loss=1.0, skipped=step == 4) for step in range(1, 9)], log_dir=tmp_path)
    assert "skipped step 4" in page_of(tmp_path).text


def test_a_running_job(tmp_path):
    rlguard.install(log_dir=tmp_path)
    with rlguard.Run() as run:
        for event in batches(LEARNS):
            run.emit(event)
        command = f"from rlguard.cli import main; main(['report', {str(tmp_path)!r}, '--html', 'page.html'])"
        toy.python(command, cwd=tmp_path, RLGUARD=0)
    page = Page(tmp_path / "page.html")
    assert "The job is still running, in step 60" in page.top and page.pictures


def test_a_killed_job(tmp_path):
    script = """
        import os, time, rlguard
        with rlguard.Run() as run:
            for step in range(1, 8):
                run.emit(rlguard.Rollouts(step=step, rewards=[step, 0]))
                time.sleep(1.1 * (step == 6))
            os.kill(os.getpid(), 9)
        """
    toy.python(script, RLGUARD=1, RLGUARD_LOG_DIR=tmp_path)
    page = page_of(tmp_path)
    assert "The job ended without notice in step 7" in page.top and "unfinished" in page.top
    assert "reward 0.5 3 3" in page.text or "reward 0.5 3.5 3.5" in page.text


@pytest.mark.parametrize("sample", sorted(Path(__file__).with_name("records").iterdir()), ids=lambda path: path.name)
def test_an_old_record(tmp_path, sample):
    page = page_of(Path(shutil.copytree(sample, tmp_path / "logs")))
    assert "does not show how the job ended" in page.top and "Deepest cause" in page.top
    assert "a release before 0.3.0 wrote it" in page.text and "What was watched" in page.text


def with_evidence(folder):
    found(rivals({MARKUP: LOST, "long": RISEN}), log_dir=folder, evidence=True)
    rlguard.uninstall()
    for file in folder.glob("evidence/*"):
        rows = [json.loads(line) | {"text": f"private {MARKUP}"} for line in file.read_text().splitlines()]
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_evidence_is_announced_and_all_text_stays_text(tmp_path, capsys):
    with_evidence(tmp_path)
    edit(tmp_path, lambda event: [event | {key: MARKUP for key in ("host", "trainer", "reason") if key in event}])
    page = page_of(tmp_path)
    assert "This page holds training text" in page.top and "it holds training text" in capsys.readouterr().err
    assert r"private </pre><script>alert(1)</script><img src=//x.invalid>$\frac{{7*7}}\x1b[2J\u202e" in page.text
    assert "script" not in page.tags and all(link.startswith(("data:", "#")) for link in page.links)
    assert not any("alert" in picture for picture in page.pictures)
    assert stat.S_IMODE((tmp_path / "page.html").stat().st_mode) == 0o600


@pytest.mark.parametrize("by_a_link", [False, True])
def test_a_record_cannot_bring_in_a_file_from_elsewhere(tmp_path, by_a_link):
    with_evidence(logs := tmp_path / "logs")
    shutil.move(logs / "evidence", tmp_path / "evidence")
    if by_a_link:
        (logs / "evidence").symlink_to(tmp_path / "evidence")
    else:
        edit(logs, lambda event: [event | {"file": f"../{event['file']}"} if "file" in event else event])
    text = page_of(logs).text
    assert "private" not in text and "its files cannot be read in this folder" in text


def four_ranks(folder, **of_rank_2):
    found(batches(LEARNS[:20]), log_dir=folder)
    rlguard.uninstall()

    def of_each_rank(event):
        for rank in range(4):
            own = {"rank": rank, "pid": rank + 1} | {
                key: f"{event[key]}{rank}" for key in ("id", "run") if type(event.get(key)) is str
            }
            if event["event"] == "end":
                own |= {
                    "ranks": 4,
                    "host_peak": 2**30 + rank,
                    "time_by_phase": {"generating": 90 + rank, "updating": 30},
                }
                own |= of_rank_2 if rank == 2 else {}
            yield event | own

    edit(folder, of_each_rank)
    return page_of(folder).text.partition("Where the time went")[2]


def test_ranks_that_are_alike(tmp_path):
    text = four_ranks(tmp_path)
    assert "generating 1 min 30 s 75% updating 30 s 25%" in text and "None stands out" in text


def test_a_rank_that_differs(tmp_path):
    text = four_ranks(tmp_path, host_peak=3 * 2**30, step=7, time_by_phase={"generating": 40, "updating": 80})
    assert "Rank 2 came only to step 7, and the others to 20" in text
    assert "Rank 2 spent 1 min 20 s while updating, where the others spent 30 s" in text
    assert "Rank 2 needed up to 3,072 MiB on the host, where the others needed 1,024 MiB" in text


def test_extreme_values_and_a_single_step_are_drawn(tmp_path, recwarn):
    found([Step(step=1, loss=-1e308, gradient_norm=1e308, learning_rate=0.0)], log_dir=tmp_path)
    assert len(page_of(tmp_path).pictures) >= 6 and not recwarn.list


@pytest.fixture
def logs(tmp_path):
    found(batches(FALLS), log_dir=tmp_path)
    rlguard.uninstall()
    return tmp_path


def refusal(logs, path, capsys):
    capsys.readouterr()
    assert cli.main(["report", str(logs), "--html", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("library", ["jinja2", "matplotlib"])
def test_without_the_extra_one_line_says_how_to_get_it(logs, library, monkeypatch, capsys):
    for name in [name for name in sys.modules if re.match(r"rlguard\.cli\.page\.(layout|charts)", name)]:
        monkeypatch.delitem(sys.modules, name)
        monkeypatch.delattr(name)
    monkeypatch.setitem(sys.modules, library, None)
    assert "pip install jinja2 matplotlib" in refusal(logs, logs / "page.html", capsys)
    assert not (logs / "page.html").exists()


def test_it_overwrites_nothing_but_a_page(logs, capsys):
    (file,) = logs.glob("*.jsonl")
    before = file.read_bytes()
    assert "is no page" in refusal(logs, file, capsys) and file.read_bytes() == before
    assert "cannot write" in refusal(logs, logs / "missing" / "page.html", capsys)


def test_json_and_fail_on_work_beside_it(logs, capsys):
    assert cli.main(["report", str(logs), "--html", os.devnull, "--json", "--fail-on", "collapse"]) == 1
    assert json.loads(capsys.readouterr().out)["verdict"] == "findings"
