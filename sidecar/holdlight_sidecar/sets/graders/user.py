"""The user's own function, in Holdlight's, TRL's or verl's signature."""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Callable
from copy import deepcopy
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import column_key
from holdlight_sidecar.sets.case import Case, Unscorable
from holdlight_sidecar.sets.reasoning import part_reasoning

_CALLING_VERSION = b"2"
"""Part of every user grader's identity: raise it when a function could be given other arguments."""
_COMPLETION = ("completion", "solution_str", "response", "output", "prediction")
_ANSWER = ("answer", "ground_truth", "target", "reference", "expected", "solution", "gold", "label")
_PROMPT = ("prompt", "question", "problem")
# What TRL passes besides the data. There is no trainer here, and a grader sees no tokens.
_TRL_EXTRAS = {"trainer_state": None, "log_extra": lambda *_, **__: None, "log_metric": lambda *_, **__: None}


class UserGrader:
    """A user grader calls the user's function with the arguments that its parameters' names ask for."""

    def __init__(self, spec: str) -> None:
        location, _, name = spec.rpartition(":")
        before = set(sys.modules)
        try:
            module = _import(location)
            self._function: Callable[..., Any] = attrgetter(name)(module)
            parameters = inspect.signature(self._function).parameters.values()
        except (Exception, SystemExit) as error:
            raise InputError(
                f"grader {spec}: cannot be loaded ({type(error).__name__}: {error}); "
                "give module:function or path.py:function"
            ) from None
        self._named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self._batched = any(one.name == "completions" for one in self._named)
        # TRL and verl give their reward functions the reasoning too, and rewards for a format look at it.
        self._takes_whole_text = self._batched or any(one.name == "solution_str" for one in self._named)
        if not self._named:
            raise InputError(f"grader {spec}: names no argument; define it as {name}(completion, answer)")
        own = [module, inspect.getmodule(inspect.unwrap(self._function))]
        imported = [sys.modules[new] for new in set(sys.modules) - before]
        self.identity = f"{name}/{_source_hash(own, imported)}"
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))

    def __call__(self, case: Case, completion: str) -> object:
        case = deepcopy(case)  # Samples of one case share it, and the function may change its arguments.
        reasoning, completion = (None, completion) if self._takes_whole_text else part_reasoning(completion)
        offered = _trl_arguments(case, completion) if self._batched else _arguments(case, completion)
        if not self._takes_whole_text:
            # A column of that name, which holds a reference, keeps its place.
            offered.setdefault("reasoning", reasoning or "")
        usual: dict[str, object] = dict.fromkeys(_ANSWER, case.answer)
        usual |= dict.fromkeys(_PROMPT, case.prompt) | dict.fromkeys(_COMPLETION, completion)
        if self._batched:
            usual = {name: [value] for name, value in usual.items()}
        by_key = {column_key(name): value for name, value in (usual | offered).items()}
        positional, keywords = [], dict(offered) if self._takes_any else {}
        unused = [
            value
            for names, value in ((_COMPLETION, completion), (_ANSWER, case.answer))
            if not self._batched and not any(one.name in names for one in self._named)
        ]
        for one in self._named:
            if column_key(one.name) in by_key:
                value = offered.get(one.name, by_key[column_key(one.name)])
            elif one.default is one.empty and unused:
                value = unused.pop(0)
            elif one.default is one.empty:
                raise Unscorable(f"the grader needs {one.name!r}, which is not a column of the frozen set")
            else:
                continue
            keywords.pop(one.name, None)
            if one.kind is one.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[one.name] = value
        return self._function(*positional, **keywords)


def _arguments(case: Case, completion: str) -> dict[str, Any]:
    # A column named `output` or `response` holds a reference, never the completion being graded.
    columns = {name: value for name, value in case.extra.items() if name.lower() not in _COMPLETION}
    defaults = {"data_source": "", "extra_info": case.extra}
    fixed = {"prompt": case.prompt, "completion": completion, "answer": case.answer, "case": case}
    # verl passes the ground truth with the type that it has in the file.
    if isinstance(nested := case.extra.get("reward_model"), dict) and "ground_truth" in nested:
        fixed["ground_truth"] = nested["ground_truth"]
    return defaults | columns | fixed


def _trl_arguments(case: Case, completion: str) -> dict[str, Any]:
    """A batch of one, so that each completion has its own time limit and its own fault."""
    reply = completion if isinstance(case.prompt, str) else [{"role": "assistant", "content": completion}]
    columns = {"answer": case.answer} | case.extra
    row = columns | {"prompts": case.prompt, "completions": reply, "completion_ids": None}
    return {name: [value] for name, value in row.items()} | _TRL_EXTRAS


def _import(location: str) -> ModuleType:
    if not location.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return import_module(location)
    path = Path(location).expanduser().resolve()
    sys.path.insert(0, str(path.parent))
    found = spec_from_file_location("holdlight_user_grader", path)
    if found is None or found.loader is None:
        raise ImportError(location)
    module = sys.modules[found.name] = module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _source_hash(own: list[ModuleType | None], imported: list[ModuleType]) -> str:
    """Covers the function's module and the user's modules that it imports; not installed libraries."""
    installed = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]))
    files = {_file(module) for module in own} | {
        file
        for file in map(_file, imported)
        if not file.startswith(installed) and "site-packages" not in file and "dist-packages" not in file
    }
    hashes = sorted(
        hashlib.sha256(Path(file).read_bytes()).digest() for file in files if Path(file).is_file()
    )
    return hashlib.sha256(b"".join([_CALLING_VERSION, *hashes])).hexdigest()[:16]


def _file(module: ModuleType | None) -> str:
    return str(getattr(module, "__dict__", {}).get("__file__") or "")
