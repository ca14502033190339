"""Setting up to read: the sets with their graders, the engine, and the protocols that they make.

A protocol is all that makes two reads comparable.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import pyarrow as pa
import structlog

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.engines.interface import Description, ReadingEngine, Workload
from holdlight_sidecar.engines.opening import open_engine
from holdlight_sidecar.engines.settings import SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.schema import CASE_COLUMNS, Entry
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.grading import (
    GraderPool,
    Graders,
    describe_ungradable,
    suggest_grader,
    ungradable,
)
from holdlight_sidecar.sets.harness.harnesses import CommandHarness, Harness, InspectHarness
from holdlight_sidecar.sets.load import FrozenSet, load_frozen
from holdlight_sidecar.sets.options import HarnessSettings
from holdlight_sidecar.settings import Settings

logger = structlog.get_logger()

_OPTIONS_THAT_CHANGE_OUTPUT = ("quantization", "kv_cache_dtype", "max_model_len", "hf_overrides")


@dataclass(frozen=True)
class ReadSet:
    """A set that the engine samples: its cases, its grader and its own view of the settings."""

    name: str
    settings: Settings
    frozen: FrozenSet
    graders: Graders

    @property
    def fingerprint(self) -> str:
        return self.frozen.fingerprint

    @cached_property
    def cases(self) -> list[Case]:
        """In order of id, so that a file with its rows in another order numbers them as the log does."""
        return sorted(self.frozen.cases, key=lambda case: case.id)

    @cached_property
    def sampling(self) -> SamplingSettings:
        return self.settings.sampling

    @property
    def workload(self) -> Workload:
        return Workload(
            [case.prompt for case in self.cases], self.sampling, [case.tools for case in self.cases]
        )


@dataclass(frozen=True)
class HarnessSet:
    """A set that a harness reads on the engine."""

    name: str
    settings: Settings
    harness: Harness
    folders: Path
    """Where the harness's latest reads leave their output."""

    @property
    def fingerprint(self) -> str:
        return self.harness.digest

    @property
    def sampling(self) -> SamplingSettings:
        return self.settings.sampling

    @property
    def workload(self) -> Workload:
        return Workload([], self.sampling)

    def stored_as(self, cases: Sequence[Case]) -> FrozenSet:
        """Its cases, to be kept under the harness's digest. Leaks and wear are counted on them."""
        return FrozenSet(tuple(cases), self.fingerprint, self.harness.source)


@dataclass(frozen=True)
class Reading:
    """Everything that reading takes. The engine starts on first use, and has the sets' workloads in order."""

    sets: list[ReadSet | HarnessSet]
    start: StartingModel
    engine_name: str
    engine: ReadingEngine


def start_graders(settings: Settings, cases: Sequence[Case], output: Path) -> Graders:
    if settings.grader == "judge" and (target := settings.judge_target()):
        from holdlight_sidecar.sets.judge import ModelJudge  # aiohttp is slow to import

        return ModelJudge(target, settings, (settings.score_low, settings.score_high), output)
    grader = settings.grader or suggest_grader(cases)
    return GraderPool(grader, workers=settings.grader_workers, timeout=settings.grader_timeout)


def _load_harness(name: str, settings: HarnessSettings, own: Settings) -> Harness:
    try:
        harness: Harness
        if settings.inspect:
            logger.info("loading an Inspect task", set=name, task=settings.inspect)
            epochs = own.samples if "samples" in own.model_fields_set else None
            harness = InspectHarness(settings, epochs, own.limit)
        else:
            harness = CommandHarness(settings, own.samples)
    except InputError as error:
        raise InputError(f"set {name}: {error}") from None
    logger.info("harness", set=name, cases=len(harness.cases) or "unknown", fingerprint=harness.digest)
    return harness


@contextmanager
def prepare_reading(settings: Settings, engine_output: Path, only: str | None = None) -> Iterator[Reading]:
    """`only` names the one set to take."""
    wanted = settings.sampled_sets()
    if not (settings.model and wanted):
        raise InputError("give --model and --frozen")
    if only is not None and only not in wanted:
        raise InputError(f"--set {only}: the sets are {', '.join(wanted)}")
    with ExitStack() as stack:

        def prepare(name: str) -> ReadSet | HarnessSet:
            own = wanted[name]
            if name in settings.harnesses:
                harness = _load_harness(name, settings.harnesses[name], own)
                return HarnessSet(name, own, harness, engine_output.with_name(f"harness-{name}"))
            try:
                frozen = load_frozen(own.frozen[0], own)
                graders = stack.enter_context(closing(start_graders(own, frozen.cases, engine_output)))
            except InputError as error:
                raise InputError(f"set {name}: {error}" if len(wanted) > 1 else str(error)) from None
            logger.info(
                "frozen set",
                set=name,
                cases=len(frozen.cases),
                fingerprint=frozen.fingerprint,
                grader=graders.identity,
            )
            if faults := ungradable(frozen.cases, graders):
                logger.warning("cases that cannot be graded", set=name, cases=describe_ungradable(faults))
            return ReadSet(name, own, frozen, graders)

        with ThreadPoolExecutor(4) as threads:  # most of the time goes to starting graders' processes
            sets = list(threads.map(prepare, wanted if only is None else [only]))
        with open_engine(settings, [each.workload for each in sets], engine_output) as opened:
            yield Reading(sets, opened.start, opened.name, opened.engine)


def frozen_set_entry(frozen: FrozenSet) -> Entry:
    """The event that stores a set's cases in the log."""
    as_json = partial(json.dumps, ensure_ascii=False)
    stored = events.FrozenSetStored(
        fingerprint=frozen.fingerprint, source=frozen.source, cases=len(frozen.cases)
    )
    rows = [
        {
            "case_id": case.id,
            "prompt": (case.prompt or None) if isinstance(case.prompt, str) else as_json(list(case.prompt)),
            "answer": case.answer,
            "slice": case.slice,
            "cluster": case.cluster,
            "extra": as_json(case.extra),
        }
        for case in sorted(frozen.cases, key=lambda case: case.id)
    ]
    return Entry(events.Event(frozen_set_stored=stored), pa.Table.from_pylist(rows, CASE_COLUMNS))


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
