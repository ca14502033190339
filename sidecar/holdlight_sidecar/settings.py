"""The sidecar's settings, from `holdlight.toml`, then `HOLDLIGHT_*` variables, then flags."""

import difflib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self, get_origin
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, SecretStr, ValidationError, model_validator

from holdlight.channel import DEFAULT_ADDRESS, is_loopback, split_address
from holdlight_sidecar.config import CONFIG_FILE, DEFAULT_DATA, PREFIX, read_config
from holdlight_sidecar.endpoint.target import ENDPOINT_KEY, JUDGE_KEY, Target
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.judge.options import JUDGE, JudgeOptions
from holdlight_sidecar.sets.options import FrozenOptions

# Read by the client or by other commands, which may share a shell with the sidecar.
CLIENT_VARIABLES = {"address", "token", "operator_token", "ca_file", "seed", "sweep", "embedding_model"}
# Never settings, so that no flag, file or dump of the settings can hold one.
KEYS = (ENDPOINT_KEY, JUDGE_KEY)


def _address(text: str) -> str:
    split_address(text)
    return text


def _url(secret: SecretStr | None) -> SecretStr | None:
    """The message never quotes it."""
    if not secret:
        return None
    text = secret.get_secret_value().strip()
    with suppress(ValueError):
        url = urlsplit(text)
        if (
            url.scheme in ("http", "https")
            and url.hostname
            and url.port != 0
            and re.fullmatch("[!-~]+", text)
        ):
            return SecretStr(text)
    raise ValueError("not a URL; write it as https://HOST/PATH, in ASCII with no spaces")


class Settings(JudgeOptions, FrozenOptions, SamplingSettings, EngineSettings):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    frozen: str | None = Field(default=None, description="the frozen set: a file or a Hugging Face dataset")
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
    budget: float = Field(default=1.0, gt=0, le=1, description="share of the cases to read, on average")

    data: Path = Field(default=DEFAULT_DATA, description="folder for the log and kept checkpoints")
    keep_gb: float = Field(default=200, ge=0, description="disk for kept checkpoints")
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
    webhook_holds_only: bool = Field(default=False, description="post only when a hold begins or ends")
    tls_cert: Path | None = Field(default=None, description="PEM certificate, needed beyond loopback")
    tls_key: Path | None = Field(default=None, description="its PEM key")
    log_json: bool = Field(default=False, description="write the sidecar's messages as JSON lines")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.model) != bool(self.frozen):
            raise ValueError("--model and --frozen go together; with neither, submitted scores are judged")
        if self.samples > 1 and not self.temperature:
            raise ValueError(f"--samples {self.samples} at --temperature 0 would all be the same")
        if self.score_low >= self.score_high:
            raise ValueError(f"--score-low {self.score_low:g} must be below --score-high {self.score_high:g}")
        if bool(self.tls_cert) != bool(self.tls_key) or not (self.tls_cert or is_loopback(self.listen)):
            raise ValueError("give both --tls-cert and --tls-key; only loopback may go without TLS")
        return self

    @model_validator(mode="after")
    def _judge_is_whole(self) -> Self:
        if self.grader != JUDGE:
            if flag := self._first_changed(*JudgeOptions.model_fields):
                raise ValueError(f"{flag} needs --grader {JUDGE}")
        elif not (self.judge_model and (self.judge_endpoint or self.endpoint)):
            raise ValueError(f"--grader {JUDGE} needs --judge-model, and --judge-endpoint or --endpoint")
        elif self.judge_samples > 1 and not self.judge_temperature:
            raise ValueError(f"--judge-samples {self.judge_samples} needs a --judge-temperature above 0")
        return self

    def judge_target(self) -> Target | None:
        if not (self.judge_model and (url := self.judge_endpoint or self.endpoint)):
            return None
        return Target(
            role=JUDGE,
            url=url,
            model=self.judge_model,
            key_variable=JUDGE_KEY if self.judge_endpoint else ENDPOINT_KEY,
            concurrency=self.judge_concurrency,
            rpm=self.judge_rpm,
            retries=self.endpoint_retries,
            timeout=self.endpoint_timeout,
            options=self.judge_option,
            plain_http_key=self.plain_http_key,
        )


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
        if first["type"] == "extra_forbidden":
            close = difflib.get_close_matches(key, Settings.model_fields, 1)
            problem = "no such setting; " + (
                f"did you mean {close[0]}?" if close else "see `holdlight serve --help`"
            )
        raise InputError(f"{places[key]}: {problem}" if key else problem) from None


def _from_variable(key: str, text: str) -> Any:
    """A setting that repeats takes one value, or JSON for several."""
    field = Settings.model_fields.get(key)
    if not field or get_origin(field.annotation) not in (list, dict):
        return text
    with suppress(ValueError):
        if isinstance(parsed := json.loads(text), list | dict):
            return parsed
    return [text]
