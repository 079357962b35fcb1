"""The job's reward function. A row's label makes it go wrong: for one answer of a group, unless it ends in 'all'."""

import itertools
import math
import time
import zlib

import torch

from integrations import proof

_ONE_AT_A_TIME = proof.version("openrlhf") >= (0, 9)

_ODD_REWARDS = {"NaN": math.nan, "-inf": -math.inf, "None": None, "two": [0.5, 0.25], "text": "0.5"}
_FIXED_REWARDS = {"0": 0.0, "0.7": 0.7, "0.5": 0.5, "3": 3.0}
_ODD_LOGS = {"key": {"timeout": 1.0}, "None log": {"accuracy": None}, "text log": {"answer": "four"}}
_ODD_LOGS["NaN log"] = {"accuracy": math.nan}
_LATER_LOGS = {"hacked": {"accuracy": 0.0, "format": 1.0}, "improves": {"accuracy": 1.0, "format": 1.0}}
_scored = itertools.count()
_FORMS = {
    "list": lambda score: [score],
    "tensor": lambda score: torch.tensor([score]),
    "bool": lambda score: score > 0.5,
    "int": lambda score: score if score > 0.5 else 0,
}


def score(query, prompt, label):
    """One response's result, as OpenRLHF wants it from 0.9 on."""
    result = {"rewards": 0.05 + zlib.crc32(query.encode()) % 900 / 1000, "extra_logs": {"accuracy": 0.25}}
    fault = label.removesuffix(" all")
    if fault == label and query[len(prompt) : len(prompt) + 1] not in ("1", "5"):
        return result
    if fault == "raise":
        raise KeyError(query)
    if fault == "hang":
        time.sleep(3600)
    if fault == "timeout":
        raise TimeoutError(query)
    if fault in ("bare", "wrong key"):
        return result["rewards"] if fault == "bare" else {"reward": result["rewards"]}
    if fault == "falls" and next(_scored) >= 7 * 16:
        result["rewards"] = 0.0
    if fault in _LATER_LOGS:
        is_late = next(_scored) >= 12 * 16
        result["extra_logs"] = dict(_LATER_LOGS[fault]) if is_late else {"accuracy": 0.75, "format": 0.25}
    if fault == "other task":
        result["extra_logs"] = {"passed": 0.75}
    result["extra_logs"] |= _ODD_LOGS.get(fault, {})
    result["rewards"] = (_ODD_REWARDS | _FIXED_REWARDS).get(fault, _FORMS.get(fault, float)(result["rewards"]))
    return result


def reward_func(queries, prompts, labels):
    results = list(map(score, queries, prompts, labels))
    if _ONE_AT_A_TIME or not all(isinstance(result, dict) and "rewards" in result for result in results):
        return results[0]
    return {"rewards": [result["rewards"] for result in results]}
