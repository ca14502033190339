"""The trainer's own prompts, and the frozen cases among them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.table import read_table
from holdlight_sidecar.preflight.finding import Finding, some_of
from holdlight_sidecar.sets.case import Case, Prompt
from holdlight_sidecar.sets.columns import Row, cell, choose_columns, known_names
from holdlight_sidecar.sets.leaks import LeakIndex
from holdlight_sidecar.sets.load import read_source
from holdlight_sidecar.sets.options import FrozenOptions
from holdlight_sidecar.sets.values import as_prompt, texts_in

_SHORTEST_PROMPT = 8


@dataclass(frozen=True)
class TrainingData:
    source: str
    prompt_column: str | None = None
    split: str = "train"

    def batches(self) -> Iterator[list[Row]]:
        """A file is streamed, so it may be far larger than a frozen set."""
        path = Path(self.source).expanduser()
        options = FrozenOptions(prompt_column=self.prompt_column, split=self.split)
        chunks = (
            read_table(path, known_names(options)) if path.is_file() else read_source(self.source, options)
        )
        return filter(None, ([row for _, row in chunk.records()] for chunk in chunks))

    def first_prompt(self) -> Prompt | None:
        """None if it is not plain which column that is."""
        rows = next(self.batches(), [])[:1]
        if not rows:
            raise InputError(f"{self.source}: has no rows; check that it was saved whole")
        options = FrozenOptions(prompt_column=self.prompt_column, answer_column="none", id_column="none")
        try:
            return as_prompt(cell(rows[0], choose_columns(self.source, rows, options).roles["prompt"]))
        except (InputError, ValueError):
            if self.prompt_column:
                raise InputError(
                    f"{self.source}: its first row has no prompt in a column {self.prompt_column!r}; give"
                    f" --train-column one of {', '.join(rows[0])}"
                ) from None
            return None


def check_overlap(
    cases: Sequence[Case], training: Sequence[TrainingData], on_progress: Callable[[int], object]
) -> Finding:
    if not training:
        return Finding("overlap", "skipped", "No training data was given.", "Give --train FILE.")
    index, rows, has_text = LeakIndex(cases), 0, False
    found: set[int] = set()
    for batch in (batch for data in training for batch in data.batches()):
        # All of a row's text, since a case may be built from several columns.
        found |= index.find(" <|> ".join(texts_in(row)) for row in batch)
        rows += len(batch)
        has_text = has_text or any(len(text) >= _SHORTEST_PROMPT for text in texts_in(batch))
        on_progress(rows)
    leaked = [cases[each].id for each in sorted(found)]
    figures = {"training_rows": rows, "leaked": len(leaked), "case_ids": leaked}
    if not (leaked or has_text):
        summary = f"The {rows:,} training rows have no prompts as text, so none could be compared."
        return Finding(
            "overlap", "warning", summary, "Give --train the data before it is tokenized.", figures
        )
    if not leaked:
        return Finding("overlap", "ok", f"No frozen case is in the {rows:,} training rows.", figures=figures)
    summary = f"{len(leaked):,} of {len(cases):,} frozen cases are in the training data: {some_of(leaked)}."
    cure = "Remove them from the training data or from the frozen set; --json lists them all."
    return Finding("overlap", "failed", summary, cure, figures)
