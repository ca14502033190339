"""Making cases of rows. A case that has no id in the file gets one later, from its content."""

from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import label
from holdlight_sidecar.sets.case import Case, Prompt
from holdlight_sidecar.sets.choices import Options, answer_letters, as_options, shuffled, with_options
from holdlight_sidecar.sets.columns import PLACEHOLDER, Columns, Row, cell, wrong_answers
from holdlight_sidecar.sets.options import FrozenOptions
from holdlight_sidecar.sets.values import as_json, as_prompt, as_text, as_tools


def make_cases(
    source: str, rows: Sequence[tuple[str, Row]], columns: Columns, options: FrozenOptions
) -> list[Case]:
    cases, questions = [], []
    for place, row in rows:
        try:
            case, choices = _case(row, columns, options)
        except ValueError as error:
            raise InputError(f"{source}, {place}: {error}") from None
        cases.append(case)
        if choices and case.answer:
            questions.append((place, case.answer, choices))
    if questions:
        letters = answer_letters(source, questions, options.choice_answers)
        cases = [replace(case, answer=letter) for case, letter in zip(cases, letters, strict=True)]
    return cases


def _case(row: Row, columns: Columns, options: FrozenOptions) -> tuple[Case, Options | None]:
    roles = columns.roles
    prompt, reply = _prompt(row, columns, options.prompt_template)
    answer = as_text(cell(row, roles["answer"])) if "answer" in roles else reply
    if not answer and options.answer_column != "none":
        raise ValueError(
            "the answer is blank; fill it in or remove the row"
            if "answer" in roles
            else "no answer column; name it with --answer-column, or give --answer-column none if your "
            "grader needs no answer"
        )
    labels = {role: _label(row, columns, role) for role in ("id", "slice", "cluster")}
    if "id" in roles and labels["id"] is None:
        raise ValueError("the id is blank; fill it in, or give --id-column none")

    extra = {name: as_json(value) for name, value in row.items() if (name,) != roles.get("prompt")}
    choices = to_be_lettered = options_of(row, columns)
    if columns.wrong_answers:
        choices = shuffled(answer, wrong_answers(row, columns.wrong_answers), str(prompt))
        answer = ascii_uppercase[choices.texts.index(answer)]
    if choices:
        prompt, extra["choices"] = with_options(prompt, choices), choices.texts
    tools = as_tools(cell(row, roles.get("tools")))
    return Case(
        labels["id"] or "", prompt, answer, labels["slice"], labels["cluster"], extra, tools
    ), to_be_lettered


def _prompt(row: Row, columns: Columns, template: str | None) -> tuple[Prompt, str]:
    """The prompt, and the assistant's reply if the row ends in one: the model must not be shown that."""
    if template:
        prompt: Prompt = PLACEHOLDER.sub(lambda name: as_text(cell(row, columns.template[name[1]])), template)
    else:
        prompt = as_prompt(cell(row, columns.roles["prompt"]))
    reply = ""
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        prompt, reply = prompt[:-1], prompt[-1]["content"].strip() or as_text(prompt[-1].get("tool_calls"))
    if not (prompt if isinstance(prompt, str) else "".join(turn["content"] for turn in prompt)).strip():
        raise ValueError("the prompt is blank; fill it in or remove the row")
    return prompt, reply


def _label(row: Row, columns: Columns, role: str) -> str | None:
    try:
        return label(cell(row, columns.roles.get(role)))
    except ValueError as error:
        raise ValueError(f"the {role} {error}") from None


def options_of(row: Row, columns: Columns) -> Options | None:
    if "choices" in columns.roles:
        return as_options(cell(row, columns.roles["choices"]))
    if not columns.options:
        return None
    texts = [as_text(cell(row, column)) for column in columns.options]
    while texts and not texts[-1]:
        texts.pop()
    return as_options(texts)
