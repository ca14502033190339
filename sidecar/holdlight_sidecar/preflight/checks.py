"""All the checks, the quick ones first."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from holdlight_sidecar.checkpoints.failure import ReadFailed
from holdlight_sidecar.child import ChildError
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.preflight import machine, read_checks
from holdlight_sidecar.preflight.finding import Finding
from holdlight_sidecar.preflight.grader import check_grader
from holdlight_sidecar.preflight.template import TrainerFormat, check_template
from holdlight_sidecar.preflight.training_data import TrainingData, check_overlap
from holdlight_sidecar.preflight.trial import Trial, try_reading
from holdlight_sidecar.reads.setup import Reading, ReadSet, prepare_reading
from holdlight_sidecar.settings import Settings

_ENGINE_LINES = 12
_NO_ANSWER = "The model did not answer."

Doing = Callable[[str, str], object]
"""Is told the stage, and how far it has got."""


@dataclass(frozen=True)
class Preflight:
    """What `holdlight check` was asked to try."""

    settings: Settings
    sample: int
    answer_format: str
    training: Sequence[TrainingData]
    trainer: TrainerFormat
    trainer_gpus: str | None

    def findings(self, doing: Doing) -> Iterator[Finding]:
        settings = self.settings
        with (
            tempfile.NamedTemporaryFile(prefix="holdlight-engine-") as output,
            prepare_reading(settings, Path(output.name)) as reading,
        ):
            for each in reading.sets:
                yield from _of_set(each, reading, self._before_the_model(each, reading, doing))
            yield machine.check_gpus(settings, self.trainer_gpus)
            doing("loading the model", "")
            trials, loaded = self._try(reading, doing)
            yield loaded
        for each, trial in zip_longest(reading.sets, trials):
            yield from _of_set(each, reading, _from_the_trial(each, trial))
        yield machine.check_memory(settings) if trials else Finding("memory", "skipped", _NO_ANSWER)
        yield machine.check_disk(reading.start, trials, settings)

    def _before_the_model(self, read_set: ReadSet, reading: Reading, doing: Doing) -> Iterator[Finding]:
        doing("trying the grader", read_set.name)
        yield check_grader(read_set, self.sample, self.answer_format)
        yield check_overlap(
            read_set.cases, self.training, lambda rows: doing("searching the training data", f"{rows:,} rows")
        )
        doing("rendering a prompt", read_set.name)
        yield check_template(read_set, reading.start, self.trainer)

    def _try(self, reading: Reading, doing: Doing) -> tuple[list[Trial], Finding]:
        model = self.settings.model
        try:
            trials = try_reading(
                reading, self.sample, lambda name, done, of: doing(f"sampling {name}", f"{done:,} of {of:,}")
            )
        except (ChildError, InputError, ReadFailed) as error:
            said = reading.engine.output.read_text(errors="replace").strip().splitlines()[-_ENGINE_LINES:]
            cure = (
                "Check --endpoint, its key, and the name that it knows the model by."
                if self.settings.endpoint
                else "Check --model and the memory that it needs, or try --engine transformers."
            )
            shown = {"the engine's output ends": "\n".join(said)} if said else {}
            return [], Finding("model", "failed", f"{model} does not answer: {error}", cure, shown=shown)
        engine, dtype, seconds = trials[0].engine.engine, trials[0].engine.dtype, trials[0].start_seconds
        on = ", ".join(filter(None, [engine, dtype]))
        figures = {"engine": engine, "dtype": dtype, "start_seconds": seconds}
        return trials, Finding("model", "ok", f"{model} is ready in {seconds:.0f} s ({on}).", figures=figures)


def _from_the_trial(read_set: ReadSet, trial: Trial | None) -> Iterator[Finding]:
    settings = read_set.settings
    if trial:
        yield read_checks.check_score(trial, settings)
        yield read_checks.check_truncation(trial, settings)
        yield read_checks.check_decoding(trial, settings)
        yield read_checks.check_time(trial, settings)
    else:
        yield from (
            Finding(check, "skipped", _NO_ANSWER) for check in ("score", "truncation", "decoding", "time")
        )
    yield read_checks.check_resolution(read_set.cases, trial, settings)


def _of_set(read_set: ReadSet, reading: Reading, findings: Iterator[Finding]) -> Iterator[Finding]:
    """Each finding names its set, and its summary does too where there are several."""
    prefix = f"{read_set.name}: " if len(reading.sets) > 1 else ""
    return (replace(each, set=read_set.name, summary=prefix + each.summary) for each in findings)
