"""A Ray driver that prints what its task and its actor saw. Only the `ray_sandbox` fixture runs it."""

import json
import os
import sys

import rlguard


def in_task():
    from verl.utils.dataset.rl_dataset import collate_fn

    collate_fn([])  # passes only where the setting empty-batch=warn has arrived
    return os.environ["USERS_OWN"], [finding.action for finding in rlguard.findings()]


class Loader:
    def load(self):
        from torch.utils.data import DataLoader
        from verl.utils.dataset.rl_dataset import collate_fn

        return list(DataLoader([{"x": 1}, {}], 2, num_workers=1, collate_fn=collate_fn))


if __name__ == "__main__":
    options, activation, log_dir = json.loads(sys.argv[1]), *sys.argv[2:]
    if activation == "install":
        rlguard.install(rules={"empty-batch": "warn"}, log_dir=log_dir)
    import ray

    ray.init(**options, runtime_env={"env_vars": {"USERS_OWN": "kept"}})
    try:
        task, loaded = ray.remote(in_task).remote(), ray.remote(Loader).remote().load.remote()
        seen = {"task": ray.get(task, timeout=200)}
        try:
            ray.get(loaded, timeout=200)
        except rlguard.GuardError as error:
            seen["actor"] = [error.rule, "key 'x' differs" in str(error)]
        print("RESULT", json.dumps(seen))
        rlguard.install("strict")
    finally:
        ray.shutdown()
