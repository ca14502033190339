"""The sidecar's own messages. They say what was logged, and never quote a frozen case."""

import sys
from collections.abc import Sequence
from contextlib import suppress

import structlog
from structlog.typing import EventDict, Processor

from holdlight.v1.events_pb2 import Record
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.text import printable

logger = structlog.get_logger()


def configure_logging(*, as_json: bool) -> None:
    def as_text(_: object, __: str, entry: EventDict) -> EventDict:
        return {key: printable(value) if isinstance(value, str) else value for key, value in entry.items()}

    # Tracebacks are rendered plainly: the fancy ones print local variables, and so frozen cases.
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso" if as_json else "%Y-%m-%d %H:%M:%S", utc=as_json),
        structlog.processors.format_exc_info,
    ]
    if as_json:
        processors.append(structlog.processors.JSONRenderer())
    else:
        console = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        processors += [as_text, console]
    structlog.configure(processors, logger_factory=lambda *_: _StandardError())


class _StandardError:
    def info(self, line: str) -> None:
        # A full disk or a closed terminal must not stop the log's writer.
        with suppress(OSError):
            sys.stderr.write(f"{line}\n")

    warning = error = exception = info


def _naming_the_set(state: State, read_id: int) -> dict[str, str]:
    """Where there are several sets, the name of this read's. A baseline has only its protocol to go by."""
    sets, protocol = state.sidecar.sets, state.protocols.get(state.reads[read_id].protocol)
    if len(sets) < 2 or protocol is None:
        return {}
    cases = protocol.frozen_set or protocol.harness
    names = [each.name for each in sets if cases and each.frozen_set == cases]
    return {"set": names[0]} if len(names) == 1 else {}


def narrate(state: State, records: Sequence[Record]) -> None:
    for sweep in state.sweeps.values():
        if records[0].seq <= sweep.duplicates_seq <= records[-1].seq:
            for sentence in sweep.duplicates:
                logger.warning("duplicate runs", sweep=sweep.name, summary=sentence)
    for record in records:
        event = record.event
        if (kind := event.WhichOneof("kind")) in ("rollouts_logged", "round_logged"):
            continue
        run = state.runs.get(event.run_id)
        log = logger.bind(run=run.label, step=event.step) if run else logger.bind(run="baseline")
        match kind:
            case "verdict_issued" | "verdict_revised" if run:
                verdict = getattr(event, kind).verdict
                facts = {"set": verdict.set} if len(run.tracks) > 1 and kind == "verdict_issued" else {}
                told = next((told for told in run.verdicts if told.seq == record.seq), None)
                facts = {"headline": told.brief.headline} | facts if told else facts
                is_amiss = STATE_NAMES[verdict.state] == "hold" or (told and told.brief.unguarded)
                say = log.warning if is_amiss else log.info
                say(STATE_NAMES[verdict.state], **facts, summary=verdict.summary)
            case "checkpoint_released" if event.checkpoint_released.for_budget:
                log.warning("a checkpoint that was still wanted was deleted, to stay within --keep-gb")
            case "run_ended" if run and run.attempt_of(event) is run.current:
                failure = {"failure": event.run_ended.failure} if event.run_ended.failure else {}
                log.info("run ended", step=run.step, **failure)
            case "history_lost":
                log.warning("this run was acknowledged uploads that are not in this log")
            case "run_started" | "checkpoint_skipped" | "hold_acknowledged" | "run_continued":
                log.info(kind.replace("_", " "))
            case "read_started":
                log.info("read started", **_naming_the_set(state, record.seq))
            case "samples_graded":
                graded = event.samples_graded
                taken = state.reads[graded.read_id].samples
                # Each tenth of a read, and not each report from the engine.
                if 10 * taken // graded.planned > 10 * (taken - graded.count) // graded.planned:
                    progress = f"{taken}/{graded.planned}"
                    log.info("reading", **_naming_the_set(state, graded.read_id), samples=progress)
            case "seed_exited":
                exited = event.seed_exited
                say = logger.warning if exited.code or exited.reason else logger.info
                say("seed exited", sweep=exited.sweep, seed=exited.seed, code=exited.code)
            case "selection_made":
                logger.info("selection", kind=event.selection_made.kind, chosen=event.selection_made.chosen)
            case "leak_found":
                log.warning("frozen cases found in training prompts", cases=len(event.leak_found.case_ids))
            case "warning_changed":
                changed = event.warning_changed
                if changed.active:
                    log.warning("warning", kind=changed.warning.kind, summary=changed.warning.text)
                else:
                    log.info("warning ended", kind=changed.warning.kind)
            case "rollouts_dropped":
                dropped = event.rollouts_dropped
                log.warning("the trainer dropped rollouts", rollouts=dropped.rollouts, reason=dropped.reason)
            case "upload_rejected":
                log.warning("upload rejected", reason=event.upload_rejected.reason)
