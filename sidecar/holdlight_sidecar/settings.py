"""The sidecar's settings, from `holdlight.toml`, then `HOLDLIGHT_*` variables, then flags."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self, get_origin

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    field_serializer,
    model_validator,
)

from holdlight.channel import DEFAULT_ADDRESS, is_loopback, split_address
from holdlight.v1.trainer_pb2 import Scale
from holdlight_sidecar.config import CONFIG_FILE, DEFAULT_DATA, PREFIX, plain_keys, read_config
from holdlight_sidecar.endpoint.target import ENDPOINT_KEY, JUDGE_KEY, Target, is_web_url
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.options import JUDGE, FrozenOptions, HarnessSettings, JudgeOptions

# Read by the client or by other commands, which may share a shell with the sidecar.
CLIENT_VARIABLES = {"address", "token", "operator_token", "ca_file", "seed", "sweep", "embedding_model"}
# Never settings, so that no flag, file or dump of the settings can hold one.
KEYS = (ENDPOINT_KEY, JUDGE_KEY)
MAX_SETS = 100
_SET_NAME = re.compile(r"[\w.-]{1,64}")
_FILE_ENDINGS = re.compile(r"(\.(jsonl?|ndjson|[ct]sv|txt|parquet|gz|zst))+$", re.IGNORECASE)


def _address(text: str) -> str:
    split_address(text)
    return text


def _url(secret: SecretStr | None) -> SecretStr | None:
    """The message never quotes it."""
    if not secret:
        return None
    if is_web_url(text := secret.get_secret_value().strip()):
        return SecretStr(text)
    raise ValueError("not a URL; write it as https://HOST/PATH, in ASCII with no spaces")


def _listed(value: Any) -> Any:
    """A setting that repeats may be given once."""
    return [] if value in (None, "") else value if isinstance(value, list) else [value]


def _set_name(name: str) -> str:
    if not _SET_NAME.fullmatch(name):
        raise ValueError("a set's name has 1 to 64 letters, digits, dots, hyphens or underscores")
    return name


def _named(frozen: str) -> tuple[str, str]:
    """A `--frozen` value as a name and a source. With no name of its own, a set is called after its file."""
    name, equals, source = frozen.partition("=")
    if equals and _SET_NAME.fullmatch(name) and not os.path.exists(frozen):
        return name, source
    stem = _FILE_ENDINGS.sub("", PurePath(frozen).name)
    return re.sub(r"[^\w.-]", "_", stem)[:64] or "frozen", frozen


def _tables(value: Any) -> Any:
    """Keys in a table are spelt as freely as those at the top. A flag gives the tables as JSON."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = json.loads(value[0])
    if not isinstance(value, dict):
        raise ValueError("write each set as a table of its own, as in [sets.math]")
    return {name: plain_keys(table) if isinstance(table, dict) else table for name, table in value.items()}


class SetOptions(JudgeOptions, FrozenOptions, SamplingSettings):
    """What each set may have its own value of. Given at the top, a value is every set's default."""

    grader: str | None = Field(
        default=None,
        description="exact, numeric, math, choice, judge, regex:PATTERN or module:function; else inferred",
    )
    grader_workers: int = Field(default=2, ge=1, le=256, description="grader processes")
    grader_timeout: float = Field(default=10, gt=0, description="seconds to grade one completion")

    score_low: float = Field(default=0.0, description="the lowest possible score")
    score_high: float = Field(default=1.0, description="the highest possible score")
    lower_is_better: bool = Field(default=False, description="the score is a loss or an error rate")
    tolerance: float = Field(
        default=0.05, gt=0, lt=1, description="the drop that `clear` rules out, as a share of the range"
    )
    budget: float = Field(
        default=1.0, gt=0, le=1, description="share of a full read's tokens to spend, on average"
    )
    patience: int | None = Field(
        default=None,
        ge=1,
        le=10_000,
        description="reads that a hold must last to become a stop; 1 stops at the first hold",
    )
    role: Literal["guard", "watch"] = Field(
        default="guard", description="guard, or watch for a set that is shown and never holds the run"
    )
    every: int = Field(default=1, ge=1, le=10_000, description="read at every so many checkpoints")
    pass_at: Annotated[list[Annotated[int, Field(ge=1, le=1024)]], BeforeValidator(_listed)] = Field(
        default_factory=list, description="also give pass@K, for a K up to --samples; repeatable"
    )

    @property
    def scale(self) -> Scale:
        return Scale(low=self.score_low, high=self.score_high, lower_is_better=self.lower_is_better)

    @property
    def sampling(self) -> SamplingSettings:
        return SamplingSettings(**{name: getattr(self, name) for name in SamplingSettings.model_fields})


class SetTable(SetOptions, HarnessSettings):
    """One `[sets.NAME]` table. With no `frozen` and no harness, it describes scores that are submitted."""

    frozen: str | None = None

    @model_validator(mode="after")
    def _nothing_that_a_harness_ignores(self) -> Self:
        ignored = {"frozen", "grader", "grader_workers", "grader_timeout", "budget", "chat_template"}
        ignored |= (FrozenOptions.model_fields.keys() | JudgeOptions.model_fields.keys()) - (
            {"limit"} if self.inspect else set()
        )
        if self.has_harness and (given := self.model_fields_set & ignored):
            raise ValueError(f"the harness brings its own cases and scores them, so leave {min(given)} out")
        return self


class Settings(SetOptions, EngineSettings):
    """All of the sidecar's settings."""

    frozen: Annotated[list[str], BeforeValidator(_listed)] = Field(
        default_factory=list,
        description="a frozen set, as FILE, NAME=FILE or a Hugging Face dataset; repeat it for several",
    )
    sets: Annotated[dict[Annotated[str, AfterValidator(_set_name)], SetTable], BeforeValidator(_tables)] = (
        Field(default_factory=dict, description="the [sets.NAME] tables of holdlight.toml, as JSON")
    )

    data: Path = Field(default=DEFAULT_DATA, description="folder for the log and kept checkpoints")
    keep_gb: float = Field(default=200, ge=0, description="disk for kept checkpoints")
    silent_minutes: float = Field(
        default=10, gt=0, description="take a run for ended once its trainer has been gone this long"
    )
    rollout_text_share: float = Field(
        default=1.0, ge=0, le=1, description="share of rollouts whose text is logged; rewards always are"
    )
    checkpoint_root: list[str] = Field(
        default_factory=list,
        description="take checkpoints only from this folder or URL; by default any file of this user, no URL",
    )
    receive_gb: float = Field(
        default=300, ge=0, description="the largest checkpoint to take over gRPC or from a URL"
    )
    listen: Annotated[str, AfterValidator(_address)] = Field(
        default=DEFAULT_ADDRESS, description="gRPC address; port 0 takes a free one"
    )
    metrics: Annotated[str, AfterValidator(lambda text: text if text == "off" else _address(text))] = Field(
        default="127.0.0.1:7412", description="Prometheus address, or off"
    )
    webhook: Annotated[SecretStr | None, AfterValidator(_url)] = Field(
        default=None, description="URL to POST state changes to; HOLDLIGHT_WEBHOOK keeps it out of `ps`"
    )
    webhook_holds_only: bool = Field(default=True, description="leave out flips between clear and unresolved")
    tls_cert: Path | None = Field(default=None, description="PEM certificate, needed beyond loopback")
    tls_key: Path | None = Field(default=None, description="its PEM key")
    log_json: bool = Field(default=False, description="write the sidecar's messages as JSON lines")

    @field_serializer("sets")
    def _only_what_is_given(self, sets: dict[str, SetTable]) -> dict[str, Any]:
        """A default in a table would hide the value at the top."""
        return {name: table.model_dump(mode="json", exclude_unset=True) for name, table in sets.items()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        sets = self.for_sets()
        if self.harnesses and not self.model:
            raise ValueError(f"set {next(iter(self.harnesses))}: a harness needs a --model to read")
        if bool(self.model) != bool(self.sampled_sets()):
            raise ValueError("--model and --frozen go together; with neither, submitted scores are judged")
        if twice := [name for name in self.harnesses if sets[name].frozen]:
            raise ValueError(f"set {twice[0]} has a harness and a --frozen file; give them different names")
        if bool(self.tls_cert) != bool(self.tls_key) or not (self.tls_cert or is_loopback(self.listen)):
            raise ValueError("give both --tls-cert and --tls-key; only loopback may go without TLS")
        if all(each.grader != JUDGE for each in [self, *sets.values()]):
            for each in [self, *sets.values()]:
                if flag := each._first_changed(*JudgeOptions.model_fields):
                    raise ValueError(f"{flag} needs --grader {JUDGE}")
        for name, each in (sets or {"": self}).items():
            if problem := each._problem_as_a_set():
                raise ValueError(f"set {name}: {problem}" if self.sets or len(sets) > 1 else problem)
        return self

    def _problem_as_a_set(self) -> str | None:
        if self.samples > 1 and not self.temperature:
            return f"--samples {self.samples} at --temperature 0 would all be the same"
        if self.score_low >= self.score_high:
            return f"--score-low {self.score_low:g} must be below --score-high {self.score_high:g}"
        if self.frozen and max(self.pass_at, default=0) > self.samples:
            return f"--pass-at {max(self.pass_at)} needs at least as many --samples"
        if self.grader == JUDGE and not (self.judge_model and (self.judge_endpoint or self.endpoint)):
            return f"--grader {JUDGE} needs --judge-model, and --judge-endpoint or --endpoint"
        if self.grader == JUDGE and self.judge_samples > 1 and not self.judge_temperature:
            return f"--judge-samples {self.judge_samples} needs a --judge-temperature above 0"
        return None

    def for_sets(self) -> dict[str, Self]:
        """The settings as each set sees them, with its own values in place and at most one `frozen`.

        The sets of `frozen` come first, and then the tables. A table of the same name adds to its set.
        """
        tables: dict[str, dict[str, Any]] = {}
        for given in self.frozen:
            name, source = _named(given)
            if name in tables:
                raise ValueError(
                    f"two frozen sets would be called {name}; name one, as in --frozen NAME={source}"
                )
            tables[name] = {"frozen": [source]}
        for name, table in self.sets.items():
            own = {
                key: getattr(table, key) for key in table.model_fields_set & SetOptions.model_fields.keys()
            }
            tables[name] = own | {"frozen": _listed(table.frozen)} | tables.get(name, {})
        if len(tables) > MAX_SETS:
            raise ValueError(f"a sidecar has at most {MAX_SETS} sets")
        return {name: self.model_copy(update=own | {"sets": {}}) for name, own in tables.items()}

    @property
    def harnesses(self) -> dict[str, HarnessSettings]:
        """The settings of each set that a harness reads."""
        return {name: table for name, table in self.sets.items() if table.has_harness}

    def sampled_sets(self) -> dict[str, Self]:
        """Of `for_sets`, those that the engine samples, for a grader or for a harness."""
        return {name: own for name, own in self.for_sets().items() if own.frozen or name in self.harnesses}

    def judge_target(self) -> Target | None:
        if not (self.judge_model and (url := self.judge_endpoint or self.endpoint)):
            return None
        key_variable = JUDGE_KEY if self.judge_endpoint else ENDPOINT_KEY
        return self._target(JUDGE, url, self.judge_model, key_variable)


def load_settings(
    flags: Mapping[str, Any], environment: Mapping[str, str], config: Path | None = None
) -> Settings:
    values = read_config(config)
    places = {key: f"{config or CONFIG_FILE}: {key}" for key in values}
    for variable, text in environment.items():
        key = variable.removeprefix(PREFIX).lower()
        if variable.startswith(PREFIX) and key not in CLIENT_VARIABLES and variable not in KEYS:
            values[key], places[key] = _from_variable(key, text), variable
    for key, value in flags.items():
        values[key], places[key] = value, "--" + key.replace("_", "-")
    try:
        return Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        key, problem = (
            str(first["loc"][0]) if first["loc"] else "",
            first["msg"].removeprefix("Value error, "),
        )
        # Within a table, the place goes on to the set's name and its key.
        inner = [str(part) for part in first["loc"][1:3] if part != "[key]"] if key == "sets" else []
        if first["type"] == "extra_forbidden":
            known = SetTable.model_fields if inner else Settings.model_fields
            close = difflib.get_close_matches([key, *inner][-1], known, 1)
            problem = "no such setting; " + (
                f"did you mean {close[0]}?" if close else "see `holdlight serve --help`"
            )
            if inner and inner[-1] in Settings.model_fields:
                problem = "this is a setting of the whole sidecar; move it above the first table"
        raise InputError(f"{'.'.join([places[key], *inner])}: {problem}" if key else problem) from None


def _from_variable(key: str, text: str) -> Any:
    """A setting that repeats takes one value, or JSON for several."""
    field = Settings.model_fields.get(key)
    if not field or get_origin(field.annotation) not in (list, dict):
        return text
    with suppress(ValueError):
        if isinstance(parsed := json.loads(text), list | dict):
            return parsed
    return [text]
