"""`python -m` this with Ray's options as JSON, and then the command's own arguments. Only ray_sandbox may start it."""

import contextlib
import json
import runpy
import sys

import wrapt

_for_good = contextlib.ExitStack()


def prepare_worker():
    """Ray calls this in each worker. It imports nothing heavy, as some workers only hold a queue."""
    wrapt.register_post_import_hook(_adapt, "openrlhf.utils.deepspeed.deepspeed")


def _adapt(_):
    import ray
    import torch

    from integrations import mishaps, unstable  # noqa: F401
    from integrations.openrlhf import no_cuda

    _for_good.enter_context(no_cuda.replaced())
    _for_good.enter_context(no_cuda.unpacked())
    # So that two runs have the same batches: no seed reaches the process that shuffles, and groups race each other.
    torch.manual_seed(0)
    real_wait = ray.wait

    def wait_in_order(refs, num_returns=1, **options):
        ready, waiting = real_wait(refs[:num_returns], num_returns=num_returns, **options)
        return ready, waiting + refs[num_returns:]

    ray.wait = wait_in_order


def main():
    import ray

    options, real_init = json.loads(sys.argv.pop(1)), ray.init
    hook = {"worker_process_setup_hook": "integrations.openrlhf.ppo_ray.on_ray.prepare_worker"}
    ray.init = lambda runtime_env: real_init(runtime_env=runtime_env | hook, **options)
    runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__")


if __name__ == "__main__":
    main()
