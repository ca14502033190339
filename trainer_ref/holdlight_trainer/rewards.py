"""The user's reward functions, called as TRL calls them."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from holdlight_trainer.data import Row
from holdlight_trainer.errors import InputError, first_line
from holdlight_trainer.settings import Settings


@dataclass(frozen=True)
class Scores:
    """One value for each completion; NaN where there is none."""

    total: Tensor
    parts: dict[str, Tensor]


class Rewards:
    def __init__(self, settings: Settings, sample_row: Row) -> None:
        self._settings = settings
        self._weights = torch.tensor(settings.reward_weights or [1.0] * len(settings.reward))
        self._functions: dict[str, Callable[..., Any]] = {}
        # One loop for the whole run: an async client stays tied to the loop it first used.
        self._async = asyncio.Runner()
        for spec in settings.reward:
            name, function = _load(spec)
            if name in self._functions:
                raise InputError(f"--reward {spec}: two functions are named {name!r}; rename one")
            try:
                inspect.signature(function).bind(**self._arguments([sample_row], [""], [[]], 1))
            except TypeError as error:
                raise InputError(
                    f"--reward {spec}: {error}; it is called with prompts, completions, completion_ids, "
                    f"trainer_state and the data's columns {list(sample_row)}, so let it take **kwargs"
                ) from None
            self._functions[name] = function

    def __call__(
        self, rows: list[Row], texts: list[str], tokens: Sequence[Sequence[int]], step: int
    ) -> Scores:
        parts = {}
        for name, function in self._functions.items():
            values = function(**self._arguments(rows, texts, tokens, step))
            if inspect.iscoroutine(values):
                values = self._async.run(values)
            parts[name] = _as_tensor(name, values, len(rows))
        stacked = torch.stack(list(parts.values()), dim=-1)
        return Scores(weighted_total(stacked, self._weights, self._settings.group_size), parts)

    def close(self) -> None:
        self._async.close()

    def _arguments(
        self, rows: list[Row], texts: list[str], tokens: Sequence[Sequence[int]], step: int
    ) -> dict[str, Any]:
        columns = {key: [row[key] for row in rows] for key in rows[0] if key != "prompt"}
        return columns | {
            "prompts": [row["prompt"] for row in rows],
            "completions": [
                text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
                for row, text in zip(rows, texts, strict=True)
            ],
            "completion_ids": [list(ids) for ids in tokens],
            "trainer_state": SimpleNamespace(global_step=step - 1, max_steps=self._settings.steps),
        }


def weighted_total(parts: Tensor, weights: Tensor, group_size: int) -> Tensor:
    """Sum the columns of `parts`, without letting a missing value pass for zero.

    A part that a whole group lacks does not apply to that prompt, and is left out. A completion that
    lacks a part which others in its group have cannot be compared with them, and gets no total.
    """
    groups = parts.view(-1, group_size, len(weights))
    applies = groups.isfinite().any(dim=1, keepdim=True)
    totals = torch.where(applies, groups * weights, 0.0).sum(dim=-1)
    return torch.where(applies.any(dim=-1), totals, torch.nan).flatten()


def _as_tensor(name: str, values: Sequence[Any], count: int) -> Tensor:
    try:
        numbers = [torch.nan if value is None else float(value) for value in values]
    except (TypeError, ValueError) as error:
        raise InputError(f"reward {name} must return a list of numbers or None: {error}") from None
    if len(numbers) != count:
        raise InputError(f"reward {name} gave {len(numbers)} values for {count} completions; give one each")
    tensor = torch.tensor(numbers, dtype=torch.float64)
    return torch.where(tensor.isfinite(), tensor, torch.nan)


def _load(spec: str) -> tuple[str, Callable[..., Any]]:
    source, _, name = spec.rpartition(":")
    if not source:
        raise InputError(f"--reward {spec}: write it as module:function or file.py:function")
    try:
        module = _import_file(Path(source).resolve()) if source.endswith(".py") else _import_module(source)
    except (ImportError, OSError, SyntaxError) as error:
        raise InputError(f"--reward {spec}: cannot load {source}: {first_line(error)}") from None
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"--reward {spec}: {source} has no function {name!r}")
    return name, function


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))  # A console script does not look there by itself.
    return import_module(name)


@cache
def _import_file(path: Path) -> ModuleType:
    """Once, however many of its functions are used, and able to import its neighbours."""
    sys.path.append(str(path.parent))
    module = ModuleType(path.stem)
    module.__file__ = str(path)
    sys.modules.setdefault(path.stem, module)
    SourceFileLoader(path.stem, str(path)).exec_module(module)
    return module
