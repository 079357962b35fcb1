"""The job's custom reward function. A row's `fault` makes it go wrong."""

import math
import time
import zlib

_answered = {}


def compute_score(solution_str, extra_info, **_):
    fault, ticket = extra_info["fault"], object()
    first_of_its_group = _answered.setdefault(extra_info["index"], ticket) is ticket  # it runs in several threads
    if fault == "NaN everywhere" or (fault == "one NaN" and first_of_its_group):
        return math.nan
    if fault == "one None" and first_of_its_group:
        return None
    if fault == "error everywhere" or (fault == "one error" and first_of_its_group):
        raise KeyError(solution_str)
    if fault == "one timeout" and first_of_its_group:
        raise TimeoutError(solution_str)
    if fault == "one hang" and first_of_its_group:
        time.sleep(3600)
    if fault == "0 everywhere" or (fault == "falls everywhere" and len(_answered) > 7 * 4):
        return 0.0
    if fault == "no format everywhere":
        return {"score": zlib.crc32(solution_str.encode()) % 64 / 64, "format": math.nan, "acc": len(solution_str)}
    return zlib.crc32(solution_str.encode()) % 64 / 64
