"""The settings that say how a set is read: from a frozen file, with `--grader judge`, or by a harness."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from holdlight_sidecar.config import PREFIX
from holdlight_sidecar.endpoint.target import JUDGE_KEY, BaseUrl, RequestOptions

JUDGE = "judge"

_SET_BY_HOLDLIGHT = {"tasks", "model", "model_base_url", "log_dir", "log_format", "log_samples", "score"}
_HAVE_A_SETTING = {"epochs": "samples", "limit": "limit", "task_args": "task_args"}
_ONLY_WITH = {"inspect": ("python", "task_args", "inspect_options"), "command": ("filter", "check_args")}


class FrozenOptions(BaseModel):
    """These are the flags that say how a frozen file is read."""

    model_config = ConfigDict(extra="forbid")

    prompt_column: str | None = Field(
        default=None, description="column with the text or chat messages; a dot reaches into a nested one"
    )
    prompt_template: str | None = Field(
        default=None, description="build the prompt from several columns, as in '{passage} {question}'"
    )
    answer_column: str | None = Field(
        default=None, description="column with the answer, or 'none' if the grader needs no answer"
    )
    id_column: str | None = Field(
        default=None, description="column with each case's id, or 'none' to derive ids from the content"
    )
    slice_column: str | None = Field(default=None, description="column that names a slice, such as a subject")
    cluster_column: str | None = Field(
        default=None, description="column that groups related cases, such as questions on one passage"
    )
    choices_column: str | None = Field(
        default=None,
        description="column with a multiple-choice question's options, several between commas, or 'none'",
    )
    tools_column: str | None = Field(
        default=None, description="column with the schemas of the tools that the model may call, or 'none'"
    )
    choice_answers: Literal["letter", "text", "from-0", "from-1"] | None = Field(
        default=None, description="how the answer names the right option, where that is ambiguous"
    )
    dataset_config: str | None = Field(default=None, description="configuration of a Hugging Face dataset")
    split: str | None = Field(
        default=None, description="split of a Hugging Face dataset; by default its only one, else test"
    )
    limit: int | None = Field(
        default=None, ge=1, description="keep this many cases: the same ones every time, in any row order"
    )


def scale_ends(scale: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,4})-(\d{1,4})", scale)
    if not found or int(found[1]) >= int(found[2]):
        raise ValueError("write it as LOW-HIGH, like 0-1 or 1-5")
    return int(found[1]), int(found[2])


class JudgeOptions(BaseModel):
    """These settings say which model judges, and how it is asked."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    judge_model: str | None = Field(default=None, description="the model that --grader judge asks")
    judge_endpoint: BaseUrl = Field(
        default=None, description=f"its OpenAI-compatible API, with the key {JUDGE_KEY}; else --endpoint"
    )
    judge_rubric: Path | None = Field(default=None, description="a text file that says what to score")
    judge_scale: Annotated[str, AfterValidator(lambda text: "{}-{}".format(*scale_ends(text)))] = Field(
        default="0-10", description="the marks that the judge gives; they are mapped onto the score's range"
    )
    judge_temperature: float = Field(default=0.0, ge=0, description="0 is greedy")
    judge_samples: int = Field(
        default=1, ge=1, le=64, description="judgements to average for each completion; needs a temperature"
    )
    judge_max_tokens: int = Field(default=1024, ge=1, le=2**20, description="most tokens in a judgement")
    judge_concurrency: int = Field(default=32, ge=1, le=512, description="judgements in flight")
    judge_rpm: float | None = Field(default=None, gt=0, description="most judgements a minute")
    judge_option: RequestOptions = Field(
        default_factory=dict, description="as --endpoint-option, for the judge; repeatable"
    )


def _words(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError('write it as a list, like ["python", "run.py"]; no shell splits it')
    return value


def _not_the_sidecars(name: str) -> str:
    if name.startswith(PREFIX):
        raise ValueError(f"a harness is never given the sidecar's own variables, such as {name}")
    return name


def _not_ours(options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if name in _SET_BY_HOLDLIGHT:
            raise ValueError(f"Holdlight sets {name} itself; leave it out")
        if name in _HAVE_A_SETTING:
            raise ValueError(f"give {name} as the set's own `{_HAVE_A_SETTING[name]}`")
    return options


Words = Annotated[list[str], BeforeValidator(_words)]


class HarnessSettings(BaseModel):
    """These keys of a `[sets.NAME]` table say which harness reads the set, and how."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    inspect: str | None = Field(default=None, description="an Inspect task: FILE, FILE@NAME or PACKAGE/NAME")
    python: str | None = Field(
        default=None, description="the interpreter that has Inspect, if the sidecar's own does not"
    )
    task_args: dict[str, Any] = Field(default_factory=dict, description="the task's arguments, as a table")
    inspect_options: Annotated[dict[str, Any], AfterValidator(_not_ours)] = Field(
        default_factory=dict, description="further arguments of Inspect's `eval`, such as sandbox"
    )

    command: Words = Field(default_factory=list, description="any other harness, as a list of words")
    check_args: Words = Field(
        default_factory=list, description="what `holdlight check` adds to the command, to keep it short"
    )

    metric: str | None = Field(default=None, description="the score to take, where the log has several")
    filter: str | None = Field(default=None, description="lm-evaluation-harness's filter, if it has several")
    cluster_field: str | None = Field(default=None, description="a field of the log that groups cases")
    sources: Words = Field(
        default_factory=list, description="further files and folders whose content is part of the protocol"
    )
    pass_env: list[Annotated[str, AfterValidator(_not_the_sidecars)]] = Field(
        default_factory=list, description="the names of further variables to pass on, such as HF_TOKEN"
    )
    harness_timeout: float = Field(default=7200, gt=0, description="seconds that one read may take")

    @property
    def has_harness(self) -> bool:
        return bool(self.inspect or self.command)

    @model_validator(mode="after")
    def _one_harness(self) -> Self:
        if self.inspect and self.command:
            raise ValueError("give `inspect` or `command`, not both")
        for name in sorted(self.model_fields_set & HarnessSettings.model_fields.keys() - _ONLY_WITH.keys()):
            kinds = [kind for kind, its_own in _ONLY_WITH.items() if name in its_own] or list(_ONLY_WITH)
            if not any(getattr(self, kind) for kind in kinds):
                raise ValueError(f"{name} needs `{'` or `'.join(kinds)}`")
        return self
