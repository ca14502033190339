"""Policies' latencies, from requests that are sent one at a time."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import replace

from holdlight_sidecar.engines.interface import ReadingEngine, Request, Sample, sample_all
from holdlight_sidecar.engines.settings import SamplingSettings
from holdlight_sidecar.sets.case import Case

MOST_REQUESTS, FEWEST_REQUESTS = 20, 5
LEAST_SECONDS, MOST_SECONDS = 3.0, 30.0


def time_requests(
    engine: ReadingEngine,
    cases: Sequence[Case],
    sampling: SamplingSettings,
    prompts: Sequence[str],
    read_seconds: float,
) -> dict[str, list[float]]:
    """By policy prompt. They take turns on each draw, so that a change in the machine's load meets them all.

    The draws are first sent as one batch, so that each prompt meets a warm engine and a warm prefix cache,
    whichever of them was read last.
    """
    seeds = sorted((zlib.crc32(case.id.encode()), index) for index, case in enumerate(cases))
    draws = [
        Request(index, cases[index].prompt, sampling, seed, tools=cases[index].tools)
        for seed, index in seeds[:MOST_REQUESTS]
    ]
    timed: dict[str, list[float]] = {prompt: [] for prompt in prompts}
    for prompt in timed:
        _samples(engine, draws, prompt)
    allowance = min(max(read_seconds / 3, LEAST_SECONDS), MOST_SECONDS)
    turns, began = list(timed), time.perf_counter()
    for number, draw in enumerate(draws):
        spent = (time.perf_counter() - began) / len(turns)
        if spent > (allowance if number >= FEWEST_REQUESTS else 2 * MOST_SECONDS):
            break
        seconds = {prompt: _time(engine, draw, prompt) for prompt in turns}
        for prompt, taken in seconds.items():
            timed[prompt] += [] if taken is None else [taken]
        turns.append(turns.pop(0))
    return timed


def _time(engine: ReadingEngine, draw: Request, prompt: str) -> float | None:
    sent = time.perf_counter()
    [sample] = _samples(engine, [draw], prompt)
    if sample.completion is None:
        return None
    return time.perf_counter() - sent if sample.seconds is None else sample.seconds


def _samples(engine: ReadingEngine, draws: Sequence[Request], prompt: str) -> list[Sample]:
    requests = [replace(draw, policy_prompt=prompt) for draw in draws]
    return [each for batch in sample_all(engine, requests) for each in batch]
