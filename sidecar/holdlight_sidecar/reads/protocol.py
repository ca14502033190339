"""What makes two reads comparable, as events."""

import hashlib
import json
from collections.abc import Sequence

import pyarrow as pa

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.engines.interface import Description
from holdlight_sidecar.engines.settings import SamplingSettings
from holdlight_sidecar.log.schema import CASE_COLUMNS, Entry
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.load import FrozenSet
from holdlight_sidecar.settings import Settings


def in_log_order(frozen: FrozenSet) -> list[Case]:
    """By id, so that a file saved with its rows in another order numbers its cases as the log does."""
    return sorted(frozen.cases, key=lambda case: case.id)


def frozen_set_entry(frozen: FrozenSet) -> Entry:
    stored = events.FrozenSetStored(
        fingerprint=frozen.fingerprint, source=frozen.source, cases=len(frozen.cases)
    )
    rows = [
        {
            "case_id": case.id,
            "prompt": case.prompt if isinstance(case.prompt, str) else _json(list(case.prompt)),
            "answer": case.answer,
            "slice": case.slice,
            "cluster": case.cluster,
            "extra": _json(case.extra),
        }
        for case in in_log_order(frozen)
    ]
    return Entry(events.Event(frozen_set_stored=stored), pa.Table.from_pylist(rows, CASE_COLUMNS))


def _json(value: Sequence[object] | dict[str, object]) -> str:
    return json.dumps(value, ensure_ascii=False)


def sampling_of(settings: SamplingSettings) -> events.Sampling:
    sampling = events.Sampling(max_tokens=settings.max_tokens, samples=settings.samples, stop=settings.stop)
    # Greedy decoding ignores the rest, so changing them must not start a new protocol.
    if settings.temperature:
        sampling.temperature, sampling.top_p = settings.temperature, settings.top_p
        sampling.seed, sampling.fresh_seeds = settings.sampling_seed, settings.fresh_seeds
    return sampling


def declare(
    given: events.ProtocolDeclared, engine: Description, settings: Settings, model_digest: str
) -> events.ProtocolDeclared:
    """`given` has the frozen set, the grader and the scale."""
    # Of vLLM's options, these change the numbers that it computes.
    options = [
        f"{key}={settings.vllm_option[key]}"
        for key in ("quantization", "kv_cache_dtype", "max_model_len", "hf_overrides")
        if key in settings.vllm_option
    ]
    protocol = events.ProtocolDeclared(
        model_digest=model_digest,
        prompts_digest=engine.workloads[0].digest,
        sampling=sampling_of(settings),
        engine=" ".join([engine.engine, *options]),
        dtype=engine.dtype,
    )
    protocol.MergeFrom(given)
    protocol.id = hashlib.sha256(protocol.SerializeToString(deterministic=True)).hexdigest()[:16]
    return protocol
