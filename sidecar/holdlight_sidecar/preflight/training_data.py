"""The trainer's own prompts: the frozen cases among them, and whether the sidecar renders its own alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.engines.interface import Tools
from holdlight_sidecar.engines.prompts import TEMPLATE_CLOCK, as_messages, as_text, render
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.table import read_table
from holdlight_sidecar.preflight.finding import Finding, Status
from holdlight_sidecar.reads.setup import ReadSet
from holdlight_sidecar.sets.case import Case, Prompt
from holdlight_sidecar.sets.columns import Row, cell, choose_columns, known_names
from holdlight_sidecar.sets.leaks import LeakIndex
from holdlight_sidecar.sets.load import read_source
from holdlight_sidecar.sets.options import FrozenOptions
from holdlight_sidecar.sets.values import as_prompt, texts_in
from holdlight_sidecar.settings import Settings
from holdlight_sidecar.text import listed

_SHORTEST_PROMPT = 8

# Stands for the question, so that two prompts can be compared by all that surrounds it.
QUESTION = "QUESTION"
_ON_ENDPOINT = "The endpoint applies its own template, which cannot be seen from here."
_OTHER_TEMPLATE = (
    "The trainer's chat template renders the same messages differently.",
    "Give --template-option the trainer's options, and leave --chat-template on. For another template, save"
    " the trainer's tokenizer with the starting model and give that folder as --model.",
)
_TEXT_PROMPTS = (
    "Training prompts are text, which TRL and the reference trainer use as it is; the sidecar adds to it.",
    "Give --no-chat-template, or make the training prompts chat messages. If the trainer does apply a"
    " template, name it with --trainer-template.",
)
_OTHER_MESSAGES = (
    "Training prompts and frozen ones differ in what surrounds the question.",
    "Give the sidecar the trainer's --system-prompt and --template-option, unless the difference is meant.",
)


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
    summary = f"{len(leaked):,} of {len(cases):,} frozen cases are in the training data: {listed(leaked)}."
    cure = "Remove them from the training data or from the frozen set; --json lists them all."
    return Finding("overlap", "failed", summary, cure, figures)


@dataclass(frozen=True)
class TrainerFormat:
    template: str | None = None
    """A tokenizer's folder or name, or a Jinja file."""
    options: Mapping[str, Any] = field(default_factory=dict)
    prompt: Prompt | None = None
    """One from the training data."""


def check_template(read_set: ReadSet, start: StartingModel, trainer: TrainerFormat) -> Finding:
    settings, prompt = read_set.settings, read_set.cases[0].prompt
    if settings.endpoint:
        return Finding("template", "skipped", _ON_ENDPOINT, shown={"sent": _as_sent(prompt, settings)})
    tokenizer = _tokenizer(str(start.folder), settings)

    def ours(prompt: Prompt, tools: Tools = ()) -> str:
        return str(tokenizer.decode(render(tokenizer, prompt, settings, tools=tools)))

    shown = {"a frozen prompt": ours(prompt, read_set.cases[0].tools)}
    if not (trainer.template or trainer.options or trainer.prompt):
        cure = "Give --train FILE, and --trainer-template if the trainer does not use the model's own."
        return Finding("template", "skipped", "There is nothing to compare it with.", cure, shown=shown)

    frame, own = ours(_framed(prompt)), tokenizer
    if trainer.template or trainer.options:
        own = _trainers_tokenizer(trainer.template, str(start.folder), settings)
        if (theirs := _applied(own, as_messages(_framed(prompt), "", settings), trainer)) != frame:
            return _differing("failed", _OTHER_TEMPLATE, shown, frame, theirs)
    elif isinstance(trainer.prompt, str):
        before, _, after = frame.rpartition(QUESTION)
        texts = (trainer.prompt, tokenizer.decode(tokenizer.encode(trainer.prompt)))
        if not any(text.startswith(before) and text.endswith(after) for text in texts):
            return _differing("warning", _TEXT_PROMPTS, shown, frame, trainer.prompt)
    if isinstance(trainer.prompt, list | tuple) and (
        (theirs := _applied(own, _framed(trainer.prompt), trainer)) != frame
    ):
        return _differing("warning", _OTHER_MESSAGES, shown, frame, theirs)
    return Finding("template", "ok", "The trainer renders its prompts the same way.", shown=shown)


def _differing(
    status: Status, why: tuple[str, str], shown: dict[str, str], ours: str, theirs: str
) -> Finding:
    return Finding("template", status, *why, shown=shown | {"sidecar": ours, "trainer": theirs})


def _framed(prompt: Prompt) -> Any:
    """Up to the last user's turn, with the question taken out."""
    if isinstance(prompt, str):
        return QUESTION
    last = max((index for index, turn in enumerate(prompt) if turn["role"] == "user"), default=len(prompt))
    return [*prompt[:last], {"role": "user", "content": QUESTION}]


def _as_sent(prompt: Prompt, settings: Settings) -> str:
    if isinstance(prompt, str) and not settings.chat_template:
        return as_text(prompt, "", settings)
    return "\n".join(f"[{turn['role']}] {turn['content']}" for turn in as_messages(prompt, "", settings))


def _applied(tokenizer: Any, messages: Sequence[Mapping[str, str]], trainer: TrainerFormat) -> str:
    try:
        options = {"tokenize": False, "add_generation_prompt": True, **TEMPLATE_CLOCK, **trainer.options}
        text = tokenizer.apply_chat_template(list(messages), **options)
    except Exception as error:  # A template is a program, and raises what it likes.
        raise InputError(
            f"{trainer.template or 'the model'}: its chat template fails ({_first_line(error)});"
            " give --trainer-template the one that the trainer uses"
        ) from None
    # Through tokens and back, as the sidecar's has been.
    return str(tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)))


def _trainers_tokenizer(template: str | None, model: str, settings: Settings) -> Any:
    file = Path(template or "").expanduser()
    if not file.is_file():
        return _tokenizer(str(file) if template else model, settings)
    tokenizer = _tokenizer(model, settings)
    try:
        tokenizer.chat_template = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise InputError(f"--trainer-template {file}: cannot be read as UTF-8; save it again so") from None
    return tokenizer


def _tokenizer(source: str, settings: Settings) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # The hub and each tokenizer format have errors of their own.
        raise InputError(
            f"{source}: no tokenizer loads from it ({_first_line(error)}); check the folder or name"
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
