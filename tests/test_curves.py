"""The curves of a run: what the record keeps of them, and the table that `report` makes."""

import json
import math

import pytest

import rlguard
from rlguard import Rollouts, Step
from rlguard.cli import _records, _summary


def train(folder, steps, reward=lambda step: step / 10, **fields):
    rlguard.install(log_dir=folder, rules={"collapse": "off"})
    with rlguard.Run() as run:
        for step in steps:
            if reward:
                run.emit(Rollouts(step=step, rewards=[reward(step)] * 2, lengths=[10, 20 + step]))
            run.emit(Step(step=step, **{name: value(step) for name, value in fields.items()}))
    rlguard.uninstall()


def merged(folder):
    return _records.merge(_records.files_in(folder))


def means(course, curve="reward"):
    return {point.first: point.mean for point in course.curves[curve]}


def test_a_short_run_keeps_every_step(tmp_path):
    train(tmp_path, range(1, 6), loss=lambda step: 1 / 2**step, learning_rate=lambda _: 1e-6)
    (course,) = merged(tmp_path).trainings.courses()
    assert means(course) == {step: step / 10 for step in range(1, 6)} and course.resumes == []
    assert means(course, "loss")[3] == 0.125 and means(course, "length")[4] == 17
    assert list(means(course, "step time")) == [1, 2, 3, 4, 5] and "host memory" in course.curves


def test_a_long_run_is_thinned_and_keeps_its_spikes(tmp_path):
    train(tmp_path, range(1, 16_385), reward=None, gradient_norm=lambda step: {9999: 1e6, 12_345: 0.0}.get(step, 1.0))
    points = merged(tmp_path).trainings.courses()[0].curves["gradient norm"]
    assert len(points) <= 1024 + 4 * 512 + 20 and (points[0].first, points[-1].last) == (1, 16_384)
    assert len({step for point in points for step in range(point.first, point.last + 1)}) == 16_384
    (high,), (low,) = [each for each in points if each.most == 1e6], [each for each in points if each.least == 0]
    assert high.first <= 9999 <= high.last and low.first <= 12_345 <= low.last


def test_a_resume_continues_the_curve_and_sets_aside_what_it_undid(tmp_path):
    train(tmp_path, range(1, 9))
    train(tmp_path, range(6, 11), reward=lambda _: 5.0)
    (course,) = merged(tmp_path).trainings.courses()
    assert list(means(course).values()) == [0.1, 0.2, 0.3, 0.4, 0.5, 5, 5, 5, 5, 5] and course.resumes == [6]
    assert [point.mean for point in course.undone["reward"][0]] == [0.6, 0.7, 0.8]


def test_a_training_that_starts_anew_has_curves_of_its_own(tmp_path):
    train(tmp_path, range(1, 9))
    train(tmp_path, range(1, 4))
    assert [course.steps for course in merged(tmp_path).trainings.courses()] == [(1, 8), (1, 3)]


def test_values_that_are_not_finite_are_left_out(tmp_path):
    train(tmp_path, range(1, 5), reward=lambda step: math.inf if step == 2 else 1.0)
    assert list(means(merged(tmp_path).trainings.courses()[0])) == [1, 3, 4]
    assert "Infinity" not in "".join(path.read_text() for path in tmp_path.glob("*.jsonl"))


def test_the_table_of_an_rl_run(tmp_path):
    train(tmp_path, range(1, 6), reward=lambda step: [0.1, 0.5, 0.9, 0.7, 0.6][step - 1], loss=lambda step: -step)
    job = merged(tmp_path)
    table = [line.split() for line in _summary.as_text(job, messages=True).split("\n\n")[1].splitlines()]
    assert table[:4] == [
        ["steps", "1", "to", "5", "first", "best", "last"],
        ["reward", "0.1", "0.9", "0.6", "best", "in", "step", "3"],
        ["loss", "-1", "-5"],
        ["length", "15.5", "17.5"],
    ]
    assert _summary.as_json(job)["values"]["reward"] == {"first": 0.1, "best": 0.9, "last": 0.6, "best_steps": [3, 3]}
    assert "first" not in _summary.as_text(job, messages=False)


def test_without_rewards_the_least_loss_is_the_best(tmp_path):
    train(tmp_path, range(1, 6), reward=None, loss=lambda step: abs(step - 4) + 1)
    assert _summary.as_json(merged(tmp_path))["values"] == {
        "loss": {"first": 4, "best": 1, "last": 2, "best_steps": [4, 4]}
    }


def test_a_line_that_stands_twice_counts_once(tmp_path):
    train(tmp_path, range(1, 6))
    before, (file,) = merged(tmp_path).trainings.courses(), tmp_path.glob("*.jsonl")
    file.write_text(file.read_text() * 2)
    assert merged(tmp_path).trainings.courses() == before


@pytest.mark.parametrize(
    "points",
    [
        7,
        [[1, 2]],
        [[2, 1, {}]],
        [[1.5, 2, {}]],
        [[1, 1, {"loss": ["x"]}]],
        [[1, 1, {"loss": [math.nan]}]],
        [[1, 1, []]],
    ],
)
def test_a_malformed_line_is_a_gap(tmp_path, points):
    train(tmp_path, range(1, 6))
    (file,) = tmp_path.glob("*.jsonl")
    line = next(event for event in map(json.loads, file.read_text().splitlines()) if event["event"] == "curves")
    file.write_text(file.read_text() + json.dumps(line | {"points": points}) + "\n")
    job = merged(tmp_path)
    assert job.gaps and len(means(job.trainings.courses()[0])) == 5
