"""The settings of a set that a harness reads."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from holdlight_sidecar.config import PREFIX

_SET_BY_HOLDLIGHT = {"tasks", "model", "model_base_url", "log_dir", "log_format", "log_samples", "score"}
_HAVE_A_SETTING = {"epochs": "samples", "limit": "limit", "task_args": "task_args"}
_ONLY_WITH = {"inspect": ("python", "task_args", "inspect_options"), "command": ("filter", "check_args")}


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
