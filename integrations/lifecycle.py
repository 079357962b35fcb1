"""Proves stalls on a clock that the test moves, so that rlguard's own limits apply and nobody waits for them."""

from integrations import proof, team
from tests.clocked import MINUTE


def pause(clock, seconds=4 * MINUTE):
    """Return a function that stalls its caller for so long."""

    def wait_for_the_server():
        clock.passing(seconds).join()

    return wait_for_the_server


def prove_a_stall(action, *phrases):
    """Unguarded the run says nothing. Guarded it names the stall once, and ends on the same bits."""
    shown = proof.prove(action, "stalled", "warn", "nothing has moved for 3 min", *phrases)
    assert shown.messages.count("stalled") == 1 and not isinstance(shown.result, proof.Crash), shown


def prove_a_shortage(action, *phrases, kind=RuntimeError):
    shown = proof.prove(action, "out-of-memory", "warn", *phrases)
    assert shown.bare.is_a(kind) and shown.result.is_a(kind), shown


def ending_of(action):
    return team.report_of(team.run(action, evidence=False, plugins=[])[1])["ending"]
