"""What a run's name says of its seed and its method."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import cache

# `grpo/seed42` and `grpo-s42`.
_MARKED_SEEDS = [
    re.compile(r"[\W_]*seed[\s_=:-]?(\d{1,18})(?!\d)", re.IGNORECASE),
    re.compile(r"(?:^|[\W_]+)s(\d{1,18})(?![^\W_])", re.IGNORECASE),
]
_LAST_NUMBER = re.compile(r"(.*?)[\W_]*(?<!\d)(\d{1,18})", re.DOTALL)
# A number after one of these is a model's version or a setting, and so is the end of 2.5 or 1e-5.
_NO_SEED = re.compile(
    r"(?:(?<![a-z])(?:gpt|o|claude|opus|sonnet|haiku|gemini|gemma|llama|qwen|qwq|phi|mistral|olmo|glm|grok|smollm"
    r"|v|r|k|lr|kl|beta|rank|bs|batch|steps?|epochs?|ckpt|checkpoint)[\W_]*|\d\.|\de-?)\d+$",
    re.IGNORECASE,
)


def split_seed(name: str, names: Collection[str]) -> tuple[str, int | None]:
    """The name without its seed, and the seed. A name with no seed or setting keeps only its folder.

    A bare number, as in `grpo_42`, is a seed only if another of `names` has its words or its number.
    """
    for pattern in _MARKED_SEEDS:
        if found := pattern.search(name):
            return (name[: found.start()] + name[found.end() :]).strip("/_- "), int(found[1])
    if own := _numbered(name):
        others = filter(None, (_numbered(other) for other in names if other != name))
        if any(own[0] == other[0] or own[1] == other[1] for other in others):
            return own
    return name if _NO_SEED.search(name) else name.rpartition("/")[0], None


@cache
def _numbered(name: str) -> tuple[str, int] | None:
    found = _LAST_NUMBER.fullmatch(name)
    return (found[1].strip("/_- "), int(found[2])) if found and not _NO_SEED.search(name) else None


def methods(names: Sequence[str]) -> dict[str, str]:
    """Each run's method, or "" for all where the names show only one."""
    parts = {name: split_seed(name, names) for name in names}
    sizes = Counter(method for method, _ in parts.values())
    seeds = [seed for _, seed in parts.values() if seed is not None]
    # Names that all differ, as they do with a time in them, are one method unless a seed comes twice
    # or each ends in a setting.
    all_differ = max(sizes.values(), default=1) == 1 and len(set(seeds)) == len(seeds)
    if len(sizes) <= 1 or (all_differ and not all(map(_NO_SEED.search, sizes))):
        return dict.fromkeys(names, "")
    return {name: method or "other runs" for name, (method, _) in parts.items()}


def picked_runs(names: Sequence[str], pattern: str) -> list[str]:
    """The runs that a pattern stands for: a name, a glob, a part between slashes, or a method."""
    if pattern in names:
        return [pattern]
    found = [name for name in names if fnmatchcase(name, pattern) or f"/{pattern.strip('/')}/" in f"/{name}/"]
    return found or [name for name in names if split_seed(name, names)[0] == pattern]
