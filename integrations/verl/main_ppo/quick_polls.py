"""Imported in every process of a job, this has V1 look at its queue every 0.1 s, and not every 2 s."""

import wrapt


@wrapt.when_imported("verl.trainer.ppo.v1.replay_buffer")
def _shorten(module):
    module.ReplayBuffer.__init__.__defaults__ = (0.1, *module.ReplayBuffer.__init__.__defaults__[1:])
