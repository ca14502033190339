"""A policy's latency, from requests that are sent one at a time."""

import time
import zlib
from collections.abc import Sequence

from holdlight_sidecar.frozen.case import Case
from holdlight_sidecar.reads.engines.interface import Draw, ReadingEngine

MOST_REQUESTS, FEWEST_REQUESTS = 20, 5
LEAST_SECONDS, MOST_SECONDS = 3.0, 60.0


def time_requests(
    engine: ReadingEngine, cases: Sequence[Case], policy_prompt: str, read_seconds: float
) -> list[float]:
    """Every policy gets the same draws in the same order, for about half as long as a read takes.

    They are first sent as one batch, so that each policy meets a warm engine and its own prompts in the
    prefix cache, whichever of them was read last.
    """
    seeds = sorted((zlib.crc32(case.id.encode()), index) for index, case in enumerate(cases))
    draws = [Draw(index, 0, seed) for seed, index in seeds[:MOST_REQUESTS]]
    for _ in engine.sample(draws, policy_prompt):
        pass
    allowance = min(max(read_seconds / 2, LEAST_SECONDS), MOST_SECONDS)
    seconds: list[float] = []
    began = time.perf_counter()
    for draw in draws:
        sent = time.perf_counter()
        if sent - began > (allowance if len(seconds) >= FEWEST_REQUESTS else MOST_SECONDS):
            break
        [sample] = [each for batch in engine.sample([draw], policy_prompt) for each in batch]
        if sample.completion is not None:
            seconds.append(time.perf_counter() - sent if sample.seconds is None else sample.seconds)
    return seconds
