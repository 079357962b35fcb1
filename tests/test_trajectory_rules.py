"""`unsampled-token` on plain events: each way to get a rollout wrong, and the sound ones that look alike."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlguard
from rlguard.adapters import _episodes
from rlguard.core.channel import Channel
from rlguard.core.run import Run
from rlguard.events import EngineGap, Trajectories, Turn

PROMPT, FIRST, PAGE, SECOND = [1, 2, 3], [10, 11, 12, 13], [50, 51, 52], [20, 21, 22, 9]
EOS = 9


class Letters:
    """The token 1112 spells the same as 11 and 12."""

    eos_token_id = EOS

    def decode(self, ids, **_):
        return "".join(str(each) for each in ids if each != EOS)


def turn(request, ids):
    return Turn(len(request), tuple(request[-16:]), tuple(ids), tuple(-each / 100 for each in ids))


TURNS = [turn(PROMPT, FIRST), turn(PROMPT + FIRST + PAGE, SECOND)]


def rollout(*pieces, turns=TURNS, log_probs=False, prompt=PROMPT):
    """Each piece has its ids, and whether they carry loss."""
    ids = [each for own, _ in pieces for each in own]
    mask = [loss for own, loss in pieces for _ in own]
    if log_probs is True:
        log_probs = [0.0 if each in (*PAGE, 70) else -each / 100 for each in ids]
    fields = _episodes.rows([prompt], [ids], [mask])
    return Trajectories(**fields, log_probs=[log_probs or None], turns=turns, tokenizer=Letters(), source_rows=[7])


def findings(*events):
    rlguard.uninstall()
    rlguard.install()
    run = Run(Channel())
    for event in events:
        run.emit(event, "here")
    return rlguard.findings()


SOUND = {
    "two turns": rollout((FIRST, 1), (PAGE, 0), (SECOND, 1), log_probs=True),
    "cut in the second": rollout((FIRST, 1), (PAGE, 0), (SECOND[:2], 1), log_probs=True),
    "cut in the page": rollout((FIRST, 1), (PAGE[:1], 0)),
    "a masked EOS is added": rollout((FIRST, 1), ([EOS], 0), (PAGE, 0), (SECOND, 1)),
    "an EOS with loss is added": rollout(([*FIRST, EOS], 1), log_probs=[-0.1, -0.11, -0.12, -0.13, 0.0]),
    "one step of several": rollout((SECOND, 1), prompt=PROMPT + FIRST + PAGE, log_probs=True),
    "the first step of several": rollout((FIRST, 1), (PAGE, 0)),
    "the reasoning is masked": rollout((FIRST[:2], 0), (FIRST[2:], 1), log_probs=True),
    "the reasoning is dropped": rollout((FIRST[2:], 1), (PAGE, 0), (SECOND, 1)),
    "the page is shortened afterwards": rollout((FIRST, 1), (PAGE[:1], 0), (SECOND, 1), log_probs=True),
    "a log-prob that really is 0": rollout(
        (FIRST, 1), turns=[turn(PROMPT, FIRST)._replace(log_probs=(0.0,) * 4)], log_probs=[0.0] * 4
    ),
    "log-probs in 16 bits": rollout((FIRST, 1), log_probs=[-0.1001, -0.1099, -0.1201, -0.1299]),
    "a sibling has the same tokens": rollout(
        (FIRST, 1), turns=[turn(PROMPT, FIRST)._replace(log_probs=(-3.0,) * 4), *TURNS], log_probs=True
    ),
    "an interrupted request goes on": rollout(
        (FIRST, 1), turns=[turn(PROMPT, FIRST[:2]), turn(PROMPT + FIRST[:2], FIRST[2:])], log_probs=True
    ),
    "a judge was asked too": rollout((FIRST, 1), turns=[turn([5, 6], [30, 31]), *TURNS]),
    "only a judge was seen": rollout((FIRST, 1), turns=[turn([5, 6], [30, 31])]),
    "a branch of another rollout": rollout((FIRST, 1), (PAGE, 0), (SECOND, 1), turns=TURNS[1:], log_probs=True),
    "all is masked": rollout((PAGE, 0)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_rollout(name):
    assert findings(SOUND[name]) == []


@pytest.mark.parametrize(
    ("event", "phrases"),
    [
        (rollout((FIRST, 1), (PAGE, 1), (SECOND, 1)), ["3 of the 11 tokens", "after turn 1", "never returned"]),
        (rollout((FIRST, 1), (PAGE[:2], 0), (PAGE[2:], 1), (SECOND, 1)), ["1 of the 9 tokens", "after turn 1"]),
        (rollout((FIRST, 1), (PAGE, 0), ([*SECOND[:3], 70, 70], 1)), ["2 of the 9 tokens", "after turn 2"]),
        (rollout((FIRST[:2] + PAGE, 1)), ["3 of the 5 tokens", "never returned"]),
        (rollout(([10, 1112, 13], 1), (PAGE, 0), (SECOND, 1)), ["1 of the 7 tokens", "in turn 1", "other tokens"]),
        (rollout(([1011, 12, 13], 1)), ["1 of the 3 tokens", "in turn 1", "other tokens"]),
        (rollout((FIRST, 1), (PAGE, 0), ([20, 2122, EOS], 1)), ["1 of the 7 tokens", "in turn 2", "other tokens"]),
        (
            rollout(
                (FIRST, 1),
                (PAGE, 0),
                (SECOND, 1),
                log_probs=[-0.1, -0.11, -0.12, -0.13, -0.2, -0.21, -0.22, -0.09, 0, 0, 0],
            ),
            ["3 of the 8 tokens", "in turn 2", "another log-prob"],
        ),
        (rollout((PROMPT[1:] + FIRST, 1), prompt=PROMPT[:1]), ["2 of the 6 tokens", "before the first turn"]),
        (
            rollout(([70, 70, *FIRST], 1), turns=[turn([*PROMPT, 70, 70], FIRST)], log_probs=True),
            ["2 of the 6 tokens", "before the first turn"],
        ),
    ],
    ids=[
        "page",
        "one-token",
        "appended",
        "cut-short",
        "merged",
        "merged-at-once",
        "second-turn",
        "slipped",
        "prompt",
        "prefilled",
    ],
)
def test_a_rollout_that_was_not_sampled_so(event, phrases):
    (finding,) = findings(event)
    assert finding.rule == "unsampled-token" and finding.details["source_rows"] == [7]
    assert all(each in finding.message for each in [*phrases, "dataset row 7"]), finding.message
    assert "batch row" not in finding.message


@given(
    st.lists(st.tuples(*[st.lists(st.integers(10, 14), min_size=1, max_size=6)] * 2), min_size=1, max_size=4), st.data()
)
def test_any_rollout_that_is_put_together_rightly_is_sound(exchanges, data):
    ids, mask, turns = [], [], []
    for answer, page in exchanges:
        turns.append(turn(PROMPT + ids, answer))
        ids, mask = ids + answer + page, mask + [1] * len(answer) + [0] * len(page)
    limit = data.draw(st.integers(1, len(ids)))
    pieces = [([each], loss) for each, loss in zip(ids[:limit], mask, strict=False)]
    assert findings(rollout(*pieces, turns=data.draw(st.permutations(turns)), log_probs=True)) == []


def gap(size):
    return EngineGap(absolute_gap=size, log_prob_gap=size)


def test_it_explains_a_gap_that_it_can_account_for():
    wrong = rollout((FIRST, 1), (PAGE, 1), (SECOND, 1), log_probs=True)
    assert findings(gap(0.01), wrong, gap(3.0))[-1].details["explained_by"] == "unsampled-token"
    assert "explained_by" not in findings(wrong, gap(0.01), gap(3.0))[-1].details
    long = list(range(100, 200))
    slight = rollout((long, 1), ([50], 1), turns=[turn(PROMPT, long)], log_probs=True)
    assert [each.details.get("explained_by") for each in findings(slight, gap(3.0))] == [None, None]


@pytest.mark.parametrize(("size", "share"), [(1, 1 / 31), (8, 1 / 31), (1024, 1 / 10)])
def test_the_first_rollouts_are_compared_and_then_a_sample(size, share):
    memory = {}
    due = [_episodes.is_due(memory, size) for _ in range(3200)]
    assert all(due[: -(-64 // size)]) and sum(due[100:]) == pytest.approx(3100 * share, abs=1)
    assert len(set(_episodes.spread(size))) == min(size, 16)
