"""The settings of `--grader judge`."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from holdlight_sidecar.endpoint.target import JUDGE_KEY, BaseUrl, RequestOptions

JUDGE = "judge"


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
