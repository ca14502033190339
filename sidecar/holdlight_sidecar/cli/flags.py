"""Command-line flags made from the fields of a settings model, so that each is declared once."""

import argparse
from collections.abc import Iterable
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from holdlight_sidecar.errors import InputError

Model = TypeVar("Model", bound=BaseModel)

_PLACEHOLDERS = {
    "data": "DIR",
    "frozen": "FILE",
    "listen": "ADDR",
    "metrics": "ADDR",
    "pass_at": "K",
    "ray": "ADDR",
    "sets": "JSON",
}


def add_flags(
    parser: argparse._ActionsContainer, model: type[BaseModel], only: Iterable[str] = (), hidden: bool = False
) -> None:
    """Adds a flag for each field to a parser or a group of its arguments. The help omits `hidden` ones."""
    for name in list(only) or model.model_fields:
        field = model.model_fields[name]
        options: dict[str, Any] = {"metavar": _placeholder(name, field)}
        if field.annotation is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) in (list, dict):
            options["action"] = "append"
        described = field.description or ""
        if default := shown_default(field):
            described += f" (default: {default})"
        options["help"] = argparse.SUPPRESS if hidden else described.replace("%", "%%")
        parser.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, **options)


def shown_default(field: FieldInfo) -> str:
    """A field's default as a user would write it, or nothing where it is empty or switched off."""
    if field.default_factory or field.is_required() or field.default is None or field.default is False:
        return ""
    if field.default is True:
        return "on"
    return f"{field.default:g}" if isinstance(field.default, float) else str(field.default)


def _placeholder(name: str, field: FieldInfo) -> str:
    """The word that stands for a flag's value in the help."""
    if {int, float} & {field.annotation, *get_args(field.annotation)}:
        return "N"
    if get_origin(field.annotation) is dict:
        return _PLACEHOLDERS.get(name, "KEY=VALUE")
    return _PLACEHOLDERS.get(name, name.rpartition("_")[2].upper())


def given(args: argparse.Namespace, model: type[BaseModel]) -> dict[str, Any]:
    """The flags that the user typed, as text for the model to validate."""
    return {name: value for name, value in vars(args).items() if name in model.model_fields}


def from_flags(args: argparse.Namespace, model: type[Model]) -> Model:
    """The model with these flags alone, for a command that reads no settings file."""
    try:
        return model(**given(args, model))
    except ValidationError as error:
        first = error.errors()[0]
        flag = "".join(f"--{str(name).replace('_', '-')}: " for name in first["loc"][:1])
        raise InputError(flag + first["msg"].removeprefix("Value error, ")) from None
