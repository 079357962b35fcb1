"""Works out the step and the phase of a hand-written loop, from its phases, its events and its optimizer."""

from collections.abc import Callable

from rlguard.adapters.torch._gpu import CudaGauge
from rlguard.core.lifecycle import following
from rlguard.core.lifecycle.memory import ANY_PHASE
from rlguard.core.run import Run
from rlguard.events import Event, Rollouts, Setup, Step, Tokens
from rlguard.rules.phases import TRAINING


class OwnCourse:
    """It counts the optimizer's steps. Once an event has given the user's own number, it counts on from that."""

    def __init__(self, run: Run, place: str, is_on: Callable[[], bool], counts_steps: bool) -> None:
        self._watch = following.begin(run, place, is_on, CudaGauge(), is_training=True)
        self._position, self._counts_steps = run.position, counts_steps
        self._position.step = 1 if counts_steps else None
        self._named, self._updates = 1, 0
        """The step that the user has named last, and the optimizer's steps since."""
        self._pace = (1, 1)
        """So many of the user's steps have passed in so many of the optimizer's."""
        self._phase, self._is_new = TRAINING, True
        self._position.move()

    def enter(self, phase: str) -> None:
        """Without steps, a phase that comes again is the only sign of a new round."""
        position = self._position
        comes_again = not self._counts_steps and self._phase == TRAINING and position.has_been_in(phase)
        self._phase = phase
        position.enter(phase)
        if comes_again or not position.has_started:
            self._begin(position.step + 1 if comes_again and position.step else position.step)

    def go_back(self, phase: str, error: BaseException | None) -> None:
        self._phase = phase or TRAINING
        self._position.go_back(self._phase, error)

    def see(self, event: Event) -> None:
        position = self._position
        if isinstance(event, Setup):
            position.steps = event.steps if type(event.steps) is int else None
            return
        position.enter(self._phase)
        if type(step := event.step) is int:
            if self._updates and step > self._named:
                self._pace = step - self._named, self._updates
            self._named, self._updates = step, 0
        if type(step) is int and step != position.step and not (self._is_new and position.has_started):
            self._begin(step)
        elif not position.has_started:
            self._begin(position.step)
        if type(step) is int:
            position.step, self._is_new = step, False
            position.move()
        if tokens := _tokens(event):
            position.memory.tokens[ANY_PHASE] = tokens
        if isinstance(event, Step) and not self._counts_steps:
            self.optimizer_has_stepped()

    def optimizer_has_stepped(self) -> None:
        position = self._position
        self._updates += 1
        position.enter(self._phase)
        if not position.has_started:
            position.begin_step(position.step)
        if (step := self._named + self._updates * self._pace[0] // self._pace[1]) != position.step:
            self._begin(step)

    def end(self, error: BaseException | None) -> None:
        position = self._position
        if (error is None or isinstance(error, SystemExit)) and self._updates and position.step != self._named:
            position.step = (position.step or 1) - 1
        if self._watch:
            following.end(self._watch, error)

    def _begin(self, step: int | None) -> None:
        self._position.begin_step(step)
        self._position.memory.tokens.clear()
        self._is_new = True


def _tokens(event: Event) -> int:
    if isinstance(event, Tokens):
        return sum(map(len, event.ids or ()))
    lengths = event.lengths if isinstance(event, Rollouts) else None
    return sum(each for each in lengths or () if type(each) is int)
