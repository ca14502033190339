"""How to read a frozen set, where its column names do not say."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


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
