"""The rules on saves and resumes, on plain events, and the arithmetic of a loader's place."""

import pytest

from rlguard.adapters.torch import _inventory, _loader_state
from rlguard.adapters.torch._files import Stored
from rlguard.adapters.torch._inventory import Live
from rlguard.events import Checkpoint, Reason, Resume, SavePlan
from rlguard.rules.base import Fault, Verified
from rlguard.rules.lifecycle import bad_checkpoint, bad_resume, unsaved_steps, zero_steps

NAMES = {"total_steps": "steps", "epochs": "epochs", "start_from_weights": "start anew", "more_steps": "epochs"}


def faults(check, event):
    return [each for each in check.find(event) if isinstance(each, Fault)]


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"torn": ["a"], "missing": ["b"]}, "torn"),
        ({"is_empty": True, "missing": ["b"]}, "empty"),
        ({"partial": ["a"]}, "partial"),
        ({"misnamed": ["_orig_mod.a"]}, "misnamed"),
        ({"missing": ["a"], "is_an_adapter": True}, "missing"),
        ({"embedding_rows": (12, 10)}, "vocabulary"),
        ({"is_untied": True}, "untied"),
        ({"stale": ["a"]}, "stale"),
        ({"unsound_ranks": 2}, "elsewhere"),
    ],
)
def test_the_deepest_flaw_is_named_and_an_earlier_verification_is_taken_back(fields, kind):
    taken_back, fault = bad_checkpoint.check.find(Checkpoint(name="last", trained=3, **fields))
    assert (taken_back.text, fault.details["kind"], fault.repair) == ("", kind, None)


@pytest.mark.parametrize(
    ("fields", "text"), [({"trained": 290}, "last holds all 290 trained tensors"), ({"files": 4}, "no torn file")]
)
def test_only_what_was_read_is_verified(fields, text):
    (verified,) = bad_checkpoint.check.find(Checkpoint(name="last", **fields))
    assert isinstance(verified, Verified) and text in verified.text


def test_nothing_is_verified_before_the_first_save():
    assert not list(bad_checkpoint.check.find(Checkpoint(trained=3)))


@pytest.mark.parametrize(
    ("last", "planned", "every", "resumed", "lost"),
    [(7, 9, 3, 0, 1), (7, 9, 0, 0, 7), (7, 9, 50, 4, 3), (6, 9, 3, 0, 0), (7, 7, 3, 0, 0), (7, 9, 3, 7, 0)],
)
def test_unsaved_steps(last, planned, every, resumed, lost):
    plan = SavePlan(last_step=last, planned_steps=planned, save_every=every, resumed_step=resumed, names=NAMES)
    found = faults(unsaved_steps.check, plan)
    assert [last - each.details["last_saved"] for each in found] == [lost] * bool(lost)


@pytest.mark.parametrize(
    ("fields", "found"),
    [
        ({}, []),
        ({"asked_rate": 1e-5, "used_rate": 1e-5 * (1 + 1e-8)}, []),
        ({"asked_rate": 1e-5, "used_rate": 1e-4}, [("rate", None)]),
        ({"lacks_optimizer": True, "is_not_read": True}, [("not read", None), ("optimizer", None)]),
        ({"repeated_rows": 3, "why_elsewhere": Reason("cause", "fix")}, [("data", None)]),
        ({"torn": ["a"], "not_loaded": ["b"]}, [("torn", "raise")]),
        ({"not_loaded": ["b"], "trained": 2}, [("weights", "raise")]),
        ({"was_not_found": True}, [("not found", "raise")]),
    ],
)
def test_only_lost_weights_stop_a_resume(fields, found):
    resume = Resume(name="last", names=NAMES, **fields)
    assert [(each.variant, each.default) for each in faults(bad_resume.check, resume)] == found


@pytest.mark.parametrize(
    ("step", "was_finished", "is_found"), [(7, False, False), (8, True, False), (8, False, True), (9, False, True)]
)
def test_a_resume_with_no_step_left(step, was_finished, is_found):
    resume = Resume(resumed_step=step, last_step=8, was_finished=was_finished, names=NAMES)
    assert bool(faults(zero_steps.check_resume, resume)) == is_found


def loader_state(served, size):
    return {
        "_num_yielded": served,
        "_sampler_iter_yielded": served,
        "_sampler_iter_state": {"samples_yielded": served * size},
    }


def test_an_unchanged_run_is_in_its_place_at_every_step():
    for rows, size in [(12, 4), (13, 4), (5, 1), (4, 4)]:
        for step in range(1, 3 * (rows // size) + 1):
            state = loader_state((step - 1) % (rows // size) + 1, size)
            assert _loader_state.place(state, _loader_state.Plan(step, 3, rows, size, "size")) == {}


@pytest.mark.parametrize(
    ("state", "step", "rows", "size", "expected"),
    [
        (loader_state(2, 2), 2, 16, 4, {"skipped_rows": 4}),
        (loader_state(4, 2), 4, 16, 4, {"skipped_rows": 8}),
        (loader_state(1, 4), 5, 24, 4, {"repeated_rows": 16}),
        (None, 3, 16, 4, {"repeated_rows": 12}),
        ({"_num_yielded": 3}, 3, 16, 4, {}),
    ],
)
def test_the_rows_that_are_skipped_or_repeated(state, step, rows, size, expected):
    found = _loader_state.place(state, _loader_state.Plan(step, 2, rows, size, "size"))
    assert {name: count for name, count in found.items() if name.endswith("rows")} == expected


@pytest.mark.parametrize(
    ("name", "plain"),
    [("module.module.a._orig_mod.b", "a.b"), ("_orig_mod.module.a", "a"), ("a.module.b", "a.module.b")],
)
def test_wrappers_are_taken_out_of_a_name(name, plain):
    assert _inventory.plain(name) == plain


@pytest.mark.parametrize(("saved", "missing"), [({"q": (4,), "k": (4,)}, []), ({"q": (4,)}, ["qk"]), ({}, ["qk"])])
def test_a_tensor_that_is_saved_in_another_layout_is_not_missing(saved, missing):
    live = [Live(["qk"], (8,), True)]
    assert _inventory.unaccounted(live, live, {name: Stored(shape) for name, shape in saved.items()}) == missing
