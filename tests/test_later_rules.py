"""`collapse` and `reward-conflict`, on curves made by hand: each fault, and the healthy runs that resemble it."""

import json
import random
import shutil

import pytest

import rlguard
from rlguard import Rollouts, Step
from rlguard.core import past, sparing
from rlguard.events import Saved


def ramp(start, end, steps):
    return [start + (end - start) * step / (steps - 1) for step in range(steps)]


LEARNS = ramp(0.2, 0.9, 40) + [0.9] * 20
FALLS = LEARNS + [0.1] * 40


def batches(means, noise=0.02, first=1, seed=0, **fields):
    """A field may be a function of the step."""
    wobble = random.Random(seed)
    for step, mean in enumerate(means, first):
        mean += wobble.gauss(0, noise)
        given = {name: each(step) if callable(each) else each for name, each in fields.items()}
        yield Rollouts(**{"step": step, "rewards": [mean - 0.01, mean + 0.01], "groups": "aa"} | given)


def found(*trainings, **settings):
    rlguard.install(**settings)
    for events in trainings:
        with rlguard.Run() as run:
            for event in events:
                run.emit(event)
    return rlguard.findings()


def test_a_fall_is_given_with_its_peak_its_beginning_and_what_moved():
    fields = {"lengths": lambda step: [200 if step <= 60 else 20] * 2, "entropy": lambda step: 0.3 + 2 * (step > 60)}
    (finding,) = found(batches(FALLS, **fields))
    assert (finding.rule, finding.action, finding.details["began"]) == ("collapse", "warn", 61)
    assert 40 <= finding.details["peak_step"] <= 60 and finding.details["peak"] == pytest.approx(0.9, abs=0.02)
    assert finding.details["step"] - 61 <= 20
    assert "the entropy from 0.3 to 2.3, the length from 200 to 20" in finding.message
    assert "has seen no checkpoint from before step 60" in finding.message


@pytest.mark.parametrize(
    ("field", "before", "after", "fix"),
    [
        ("learning_rate", 1e-6, 1e-4, "find what raised the learning rate"),
        ("gradient_norm", 0.5, 40.0, "try a lower learning rate"),
        ("learning_rate", 1e-4, 1e-6, "check the reward function and the prompts"),
    ],
)
def test_the_fix_follows_from_what_moved(field, before, after, fix):
    steps = (Step(step=step, **{field: before if step < 60 else after}) for step in range(1, 101))
    (finding,) = found([event for pair in zip(batches(FALLS), steps, strict=True) for event in pair])
    assert fix in finding.message


@pytest.mark.parametrize(("scale", "shift"), [(1000, 0), (1e-3, 0), (5, -7)])
def test_the_rewards_unit_does_not_matter(scale, shift):
    (finding,) = found(batches([scale * mean + shift for mean in FALLS], noise=0.02 * scale))
    assert finding.details["began"] == 61


HEALTHY = {
    "mastered": (LEARNS + [0.9] * 300, 0.02),
    "noisy, and never learning": ([0.3] * 600, 0.2),
    "noisy, and learning": (ramp(0.2, 0.5, 600), 0.15),
    "a dip": (LEARNS + [0.1] * 8 + [0.9] * 60, 0.02),
    "a KL term that tightens": (LEARNS + ramp(0.9, 0.65, 200), 0.02),
    "a drift on a plateau": (ramp(0.9, 0.85, 300), 0.002),
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_curve_is_quiet(name, seed):
    assert found(batches(*HEALTHY[name], seed=seed)) == []


def of_one_prompt(draws, rate):
    """Its own chance of a right answer varies widely around the rate."""
    chance = draws.betavariate(rate, 1 - rate)
    return [float(draws.random() < chance) for _ in range(8)]


CHANCE = {
    "even scores": lambda draws, _: [draws.random() for _ in range(16)],
    "around 0": lambda draws, _: [draws.gauss(0, 1) for _ in range(4)],
    "mostly right": lambda draws, _: [float(draws.random() < 0.85) for _ in range(4)],
    "seldom right": lambda draws, _: [float(draws.random() < 0.05) for _ in range(16)],
    "one prompt a batch": lambda draws, _: of_one_prompt(draws, 0.3),
    "one prompt a batch, and learning": lambda draws, step: of_one_prompt(draws, 0.3 + step / 500),
}


@pytest.mark.parametrize("name", CHANCE)
def test_a_lucky_stretch_is_no_peak(name):
    def training(draws):
        for step in range(1, 151):
            rewards = CHANCE[name](draws, step)
            yield Rollouts(step=step, rewards=rewards, groups=[0] * len(rewards))

    findings = found(*(training(random.Random(seed)) for seed in range(40)))
    assert "collapse" not in {each.rule for each in findings}


def test_a_coarse_reward_that_really_falls():
    draws = random.Random(0)
    scores = ([float(draws.random() < rate) for _ in range(4)] for rate in [0.85] * 60 + [0.15] * 40)
    (finding,) = found(Rollouts(step=step, rewards=each) for step, each in enumerate(scores, 1))
    assert finding.rule == "collapse" and abs(finding.details["began"] - 61) <= 5 and finding.details["step"] <= 85


def test_the_kl_term_is_no_part_of_the_level():
    assert found(batches([0.9] * 200, kl_terms=lambda step: [-step / 100] * 2)) == []


def test_a_new_dataset_after_a_resume_is_no_fall():
    assert found(batches(LEARNS), batches(ramp(0.1, 0.3, 60), first=61)) == []


def test_in_a_curriculum_a_fall_is_only_noted(capsys):
    longer = {"lengths": lambda step: [100 + 200 * (step > 60)] * 2}
    (finding,) = found(batches(FALLS, in_order=True, **longer), rules={"collapse": "fix"})
    assert "may just be harder" in finding.message and capsys.readouterr().err == ""


def test_a_curriculum_does_not_excuse_a_policy_that_has_broken_down(capsys):
    found(batches(FALLS, in_order=True, lengths=lambda step: [200 if step <= 60 else 3] * 2))
    assert "rlguard[collapse]" in capsys.readouterr().err


@pytest.mark.parametrize("mastered", [0, 3, 30])
def test_it_explains_no_signal(capsys, mastered):
    flat = (Rollouts(step=step, rewards=[step <= 60 + mastered] * 2, groups="aa") for step in range(61, 150))
    *_, fall, effect = found([*batches(LEARNS), *flat])
    assert (effect.rule, effect.details["explained_by"]) == ("no-signal", "collapse")
    assert fall.details["step"] == 70 + mastered and capsys.readouterr().err.count("rlguard[") == 1


def test_raise_stops_the_run():
    with pytest.raises(rlguard.GuardError, match="the fall began at step 61"):
        found(batches(FALLS), rules={"collapse": "raise"})


def test_a_second_fall_is_reported_only_after_a_new_peak():
    falls = found(batches(FALLS + [0.6] * 40 + [0.1] * 40 + [1.2] * 40 + [0.1] * 40))
    assert [each.details["began"] for each in falls] == [61, 221]


def saving(folder, *, removed=(), rotates=True, **settings):
    """Return the finding, and what was spared at the end."""
    rlguard.install(**settings)
    with rlguard.Run() as run:
        for event in batches(FALLS):
            run.emit(event)
            if event.step % 10 == 0 and event.step not in removed:
                (folder / str(event.step)).mkdir()
                (folder / str(event.step) / "weights").write_bytes(b"0" * 100)
            if event.step % 10 == 0:
                past.trainings[-1].see_save(Saved(event.step, str(folder / str(event.step)), rotates))
        spared = sparing.spared(run._run.channel)
    assert sparing.spared(run._run.channel) == []
    return *rlguard.findings(), spared


def test_the_checkpoint_that_made_the_first_bad_batch_is_not_the_one_to_keep(tmp_path):
    finding, spared = saving(tmp_path)
    assert spared == [str(tmp_path / "50")] == [finding.details["checkpoint"]]
    assert finding.action == "fix" and "rotation spares 50" in finding.message


def test_it_names_only_a_checkpoint_that_is_left(tmp_path):
    assert saving(tmp_path, removed=[50])[1] == [str(tmp_path / "40")]


def test_it_says_when_rotation_was_quicker(tmp_path):
    finding, spared = saving(tmp_path, removed=range(51))
    assert "no checkpoint from before the fall is left" in finding.message and not spared


@pytest.mark.parametrize("options", [{"mode": "warn"}, {"rules": {"collapse": "warn"}}, {"rotates": False}])
def test_nothing_is_spared_in_warn_mode_or_without_rotation(tmp_path, options):
    finding, spared = saving(tmp_path, **options)
    assert f"go back to {tmp_path / '50'}" in finding.message and "spares" not in finding.message and not spared


def test_nothing_is_spared_on_a_full_disk(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=99)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    finding, spared = saving(tmp_path)
    assert "would not fit on the disk" in finding.message and finding.action == "warn" and not spared


def rivals(curves, key="rewards_by_function", noise=0.02, **fields):
    wobble = random.Random(0)
    for step, means in enumerate(zip(*curves.values(), strict=True), 1):
        means = [mean and mean + wobble.gauss(0, noise) for mean in means]
        scores = {name: [0.9 * mean, 1.1 * mean] for name, mean in zip(curves, means, strict=True)}
        yield Rollouts(step=step, rewards=[1, 2], groups="aa", ids=[[step], [step]], **{key: scores}, **fields)


LOST, RISEN = [0.6] * 20 + ramp(0.6, 0, 20) + [0.0] * 20, [0.2] * 20 + ramp(0.2, 2, 40)


def conflicts(*arguments, **fields):
    return [each for each in found(rivals(*arguments, **fields)) if each.rule == "reward-conflict"]


def test_a_conflict_says_which_by_how_much_and_since_when():
    (finding,) = conflicts({"right": LOST, "steady": [1.0] * 60, "long": RISEN})
    assert (finding.details["fallen"], finding.details["risen"]) == ("right", "long")
    assert 10 <= finding.details["since"] <= 22 and "has fallen from 0.6" in finding.message
    assert finding.action == "warn"


def test_a_conflict_among_scores_without_a_weight():
    assert conflicts({"acc": LOST, "format": RISEN}, "extra_scores")


@pytest.mark.parametrize(
    ("curves", "fields"),
    [
        ({"right": RISEN, "penalty": ramp(-0.01, -1, 60)}, {}),
        ({"right": RISEN, "penalty": ramp(-1, -0.01, 60)}, {}),
        ({"right": RISEN, "cost": LOST}, {"reward_weights": {"cost": -1}}),
        ({"right": RISEN, "timeouts": LOST}, {"reward_weights": {"timeouts": 0}}),
        ({"right": RISEN, "brief": ramp(1, 0.4, 60)}, {}),
        ({"right": LOST, "format": LOST}, {}),
        ({"maths": [0.6] * 30 + [0.0] * 30, "code": [0.0] * 30 + [0.5] * 30}, {}),
        ({"right": RISEN, "rare": [0.0] * 12 + [0.5] + [0.0] * 47}, {}),
        ({"acc": RISEN, "tool_errors": LOST}, {"key": "extra_scores"}),
    ],
)
def test_rewards_that_are_in_no_conflict(curves, fields):
    assert conflicts(curves, **fields) == []


@pytest.mark.parametrize("name", ["seldom right", "one prompt a batch"])
def test_a_rare_reward_comes_and_goes_while_another_rises(name):
    def training(draws):
        for step in range(1, 301):
            right = CHANCE[name](draws, step)
            scores = {"right": right, "format": [float(draws.random() < 0.2 + step / 400) for _ in right]}
            yield Rollouts(step=step, rewards=right, rewards_by_function=scores)

    findings = found(*(training(random.Random(seed)) for seed in range(20)))
    assert "reward-conflict" not in {each.rule for each in findings}


def test_the_evidence_has_responses_from_before_and_after(tmp_path):
    findings = found(rivals({"right": LOST, "long": RISEN}), log_dir=tmp_path, evidence=True)
    (details,) = [each.details for each in findings if each.rule == "reward-conflict"]
    rows = [json.loads(line) for line in next(tmp_path.glob("evidence/reward-conflict*")).read_text().splitlines()]
    assert [row["text"] for row in rows] == [str(details["since"])] * 2 + [str(details["step"])] * 2
