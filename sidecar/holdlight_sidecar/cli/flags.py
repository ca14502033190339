"""Command-line flags made from the fields of a settings model, so that each is declared once."""

import argparse
from collections.abc import Iterable
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError

from holdlight_sidecar.errors import InputError

Model = TypeVar("Model", bound=BaseModel)


def add_flags(parser: argparse.ArgumentParser, model: type[BaseModel], only: Iterable[str] = ()) -> None:
    for name in list(only) or model.model_fields:
        field = model.model_fields[name]
        options: dict[str, Any] = {}
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif get_origin(field.annotation) in (list, dict):
            options["action"] = "append"
        described = field.description or ""
        if field.default_factory is None and not field.is_required() and field.default not in (None, ""):
            described += f" (default: {field.default})"
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, default=argparse.SUPPRESS, help=described.replace("%", "%%"), **options)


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
