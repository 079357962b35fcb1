import contextlib
import inspect
import io
import time

import torch
from transformers import TrainerCallback
from trl.trainer import utils

import rlguard
from integrations.benchmarks.ratios import compare, show
from integrations.trl import rig
from rlguard.core import settings
from rlguard.core.settings import Settings

SETTINGS = Settings("fix", {}, None)
STEPS, WARM_UP = 4004, 4


class Alternate(TrainerCallback):
    """Times whole steps, data loading included, with the guards off, on, on, off."""

    def __init__(self):
        self.times = {False: [], True: []}
        self.on, self.start = False, time.perf_counter()
        settings.active = SETTINGS  # the guards that span the whole run have to see it begin

    def on_step_end(self, args, state, control, **_):
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        if state.global_step > WARM_UP:
            self.times[self.on].append(time.perf_counter() - self.start)
        self.on = state.global_step % 4 in (1, 2)
        settings.active = SETTINGS if self.on else None  # install() would empty the CPU's caches
        self.start = time.perf_counter()


def whole_steps(name, rows, given=None, *, label="", target=1.01, steps=STEPS, **settings):
    timer = Alternate()
    with contextlib.redirect_stdout(io.StringIO()):
        rig.build(
            name, rows, given={"callbacks": [timer], **(given or {})}, max_steps=steps, learning_rate=1e-6, **settings
        ).train()
    pairs = list(zip(timer.times[False], timer.times[True], strict=True))
    show(label or f"a whole {name} step, tiny model", pairs, target)


if __name__ == "__main__":
    rlguard.install()
    bare_pad, rows = inspect.unwrap(utils.pad), [torch.arange(512) for _ in range(8)]
    compare("pad, 8 rows of 512", lambda: bare_pad(rows), lambda: utils.pad(rows), target=1.10, repeats=100)
    whole_steps("DPO", [rig.pair()] * 2 * STEPS)
    whole_steps("GRPO", rig.PROMPTS[:1] * STEPS, {"reward_funcs": rig.alternating}, max_completion_length=16)
