"""A protocol is all that makes two reads comparable. This makes the events that declare one."""

import hashlib
import json
from collections.abc import Sequence

import pyarrow as pa

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.engines.interface import Description
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.schema import CASE_COLUMNS, Entry
from holdlight_sidecar.reads.setup import HarnessSet, ReadSet
from holdlight_sidecar.sets.load import FrozenSet

_OPTIONS_THAT_CHANGE_OUTPUT = ("quantization", "kv_cache_dtype", "max_model_len", "hf_overrides")


def frozen_set_entry(frozen: FrozenSet) -> Entry:
    stored = events.FrozenSetStored(
        fingerprint=frozen.fingerprint, source=frozen.source, cases=len(frozen.cases)
    )
    rows = [
        {
            "case_id": case.id,
            "prompt": (case.prompt or None) if isinstance(case.prompt, str) else _json(list(case.prompt)),
            "answer": case.answer,
            "slice": case.slice,
            "cluster": case.cluster,
            "extra": _json(case.extra),
        }
        for case in sorted(frozen.cases, key=lambda case: case.id)
    ]
    return Entry(events.Event(frozen_set_stored=stored), pa.Table.from_pylist(rows, CASE_COLUMNS))


def _json(value: Sequence[object] | dict[str, object]) -> str:
    return json.dumps(value, ensure_ascii=False)


def sampling_of(read_set: ReadSet | HarnessSet) -> events.Sampling:
    settings = read_set.sampling
    sampling = events.Sampling(max_tokens=settings.max_tokens, samples=settings.samples, stop=settings.stop)
    # Greedy decoding ignores the rest, so changing them must not start a new protocol.
    # A harness may ask for a temperature of its own.
    if settings.temperature or isinstance(read_set, HarnessSet):
        sampling.temperature, sampling.top_p = settings.temperature, settings.top_p
        sampling.seed, sampling.fresh_seeds = settings.sampling_seed, settings.fresh_seeds
    return sampling


def declare(
    sets: Sequence[ReadSet | HarnessSet], engine: Description, model_digest: str
) -> dict[str, events.ProtocolDeclared]:
    """Each set's protocol on this engine, by the set's name."""
    protocols: dict[str, events.ProtocolDeclared] = {}
    for each, prompts in zip(sets, engine.workloads, strict=True):
        given = each.settings.vllm_option
        options = [f"{key}={given[key]}" for key in _OPTIONS_THAT_CHANGE_OUTPUT if key in given]
        protocol = protocols[each.name] = events.ProtocolDeclared(
            scale=each.settings.scale,
            model_digest=model_digest,
            prompts_digest=prompts.digest,
            sampling=sampling_of(each),
            engine=" ".join([engine.engine, *options]),
            dtype=engine.dtype,
        )
        if isinstance(each, HarnessSet):
            protocol.harness = each.harness.digest
        else:
            protocol.frozen_set, protocol.grader = each.frozen.fingerprint, each.graders.identity
        protocol.id = hashlib.sha256(protocol.SerializeToString(deterministic=True)).hexdigest()[:16]
        if (twin := next(name for name, other in protocols.items() if other.id == protocol.id)) != each.name:
            raise InputError(
                f"the sets {twin} and {each.name} have the same cases, sampling and grader; keep one"
            )
    return protocols
