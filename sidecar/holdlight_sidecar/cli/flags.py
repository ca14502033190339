"""Command-line flags made from the fields of a settings model, so that each is declared once."""

import argparse
from typing import Any, get_origin

from pydantic import BaseModel


def add_flags(parser: argparse.ArgumentParser, model: type[BaseModel]) -> None:
    for name, field in model.model_fields.items():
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
