"""A trainer's settings as the flat text that tells one method from another."""

import dataclasses
import enum
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from holdlight.encode import encodable
from holdlight.redact import Redactor, names_a_secret, words_of

MAX_VALUE_CHARACTERS = 300
MAX_SETTINGS = 5_000
_PLAIN_VALUE = re.compile(r"True|False|[-.\d]{1,7}")
# Runs whose settings differ are never pooled, and these differ between the seeds of one method.
_OF_ONE_LAUNCH = {
    *("run", "run_name", "run_id", "exp_name", "experiment_name", "resume", "resume_from_checkpoint"),
    *("out", "output", "out_dir", "output_dir", "save_dir", "save_path", "log_dir", "logging_dir", "run_dir"),
    *("checkpoint_dir", "ckpt_dir", "address", "local_rank"),
}


def flat_config(config: Any) -> dict[str, str]:
    """Nested settings under dotted names, without secrets, seeds and what belongs to one launch."""
    return {name: text for name, text in _flat(config).items() if not _names_a_seed(name)}


def seed_settings(config: Any) -> dict[str, str]:
    """The settings that `flat_config` leaves out because they name a seed."""
    return {name: text for name, text in _flat(config).items() if _names_a_seed(name)}


def _names_a_seed(name: str) -> bool:
    return any("seed" in words_of(part)[-1:] for part in name.split("."))


def _flat(config: Any) -> dict[str, str]:
    if _fields(config) is None:
        raise TypeError(f"config must be a dict, a dataclass or a Namespace, not {type(config).__name__}")
    redact = Redactor()
    flat = {redact(name): _short(redact(text)) for name, text in _leaves("", config)}
    if len(flat) > MAX_SETTINGS:
        raise ValueError(f"config has {len(flat):,} settings, and the limit is {MAX_SETTINGS:,}")
    return flat


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):
        return dict(value)
    return vars(value) if type(value).__name__.endswith("Namespace") else None


def _leaves(path: str, value: Any) -> Iterator[tuple[str, str]]:
    fields = _fields(value)
    if _is_list(value) and any(_fields(item) is not None or _is_list(item) for item in value):
        fields = dict(enumerate(value))
    if fields is None:
        yield encodable(path), encodable(_text(value))
        return
    for key, item in fields.items():
        name = str(key)
        if not (name in _OF_ONE_LAUNCH or _is_secret(name, item)):
            yield from _leaves(f"{path}.{name}" if path else name, item)


def _is_secret(name: str, value: Any) -> bool:
    """A number or a switch, such as `max_token_len`, is a setting whatever its name."""
    if isinstance(value, int | float) or (isinstance(value, str) and _PLAIN_VALUE.fullmatch(value)):
        return "password" in words_of(name)
    return names_a_secret(name)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, Set):
        value = sorted(value, key=_text)
    if _is_list(value):
        # As in a command line: ["--api-key", "..."].
        texts = [_text(item) for item in value]
        after_flag = [False, *(text.startswith("-") and names_a_secret(text) for text in texts)]
        return f"[{', '.join(text for text, secret in zip(texts, after_flag, strict=False) if not secret)}]"
    if value is None or isinstance(value, str | os.PathLike) or hasattr(value, "__float__"):
        return str(value)
    # An object's repr may hold a credential, or a memory address that differs in every launch.
    is_dtype = type(value).__name__ == "dtype"
    return str(value) if is_dtype else str(getattr(value, "__name__", type(value).__name__))


def _short(text: str) -> str:
    if len(text) <= MAX_VALUE_CHARACTERS:
        return text
    return f"{text[:MAX_VALUE_CHARACTERS]}… {hashlib.sha256(text.encode()).hexdigest()[:12]}"
