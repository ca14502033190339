"""All the checks, the quick ones first."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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
from holdlight_sidecar.reads.setup import Reading, prepare_reading
from holdlight_sidecar.settings import Settings

_ENGINE_LINES = 12

Doing = Callable[[str, str], object]
"""Is told the stage, and how far it has got."""


@dataclass(frozen=True)
class Preflight:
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
            doing("trying the grader", "")
            yield check_grader(reading, settings, self.sample, self.answer_format)
            yield check_overlap(
                reading.cases,
                self.training,
                lambda rows: doing("searching the training data", f"{rows:,} rows"),
            )
            yield machine.check_gpus(settings, self.trainer_gpus)
            doing("rendering a prompt", "")
            yield check_template(reading, settings, self.trainer)
            doing("loading the model", "")
            trial, loaded = self._try(reading, doing)
            yield loaded
        if trial:
            yield read_checks.check_score(trial, settings)
            yield read_checks.check_truncation(trial, settings)
            yield read_checks.check_time(trial, settings)
            yield machine.check_memory(settings)
        else:
            for check in ("score", "truncation", "time", "memory"):
                yield Finding(check, "skipped", "The model did not answer.")
        yield read_checks.check_resolution(reading.cases, trial, settings)
        yield machine.check_disk(reading.start, trial, settings)

    def _try(self, reading: Reading, doing: Doing) -> tuple[Trial | None, Finding]:
        model = self.settings.model
        try:
            trial = try_reading(
                reading,
                self.sample,
                self.settings.samples,
                lambda done, of: doing("sampling", f"{done:,} of {of:,}"),
            )
        except (ChildError, InputError, ReadFailed) as error:
            said = reading.engine.output.read_text(errors="replace").strip().splitlines()[-_ENGINE_LINES:]
            cure = (
                "Check --endpoint, its key, and the name that it knows the model by."
                if self.settings.endpoint
                else "Check --model and the memory that it needs, or try --engine transformers."
            )
            shown = {"the engine's output ends": "\n".join(said)} if said else {}
            return None, Finding("model", "failed", f"{model} does not answer: {error}", cure, shown=shown)
        engine, dtype = trial.engine.engine, trial.engine.dtype
        on = ", ".join(filter(None, [engine, dtype]))
        figures = {"engine": engine, "dtype": dtype, "start_seconds": trial.start_seconds}
        summary = f"{model} is ready in {trial.start_seconds:.0f} s ({on})."
        return trial, Finding("model", "ok", summary, figures=figures)
