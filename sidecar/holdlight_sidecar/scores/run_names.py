"""What a run's name says of its seed and its method."""

import re
from collections import Counter
from collections.abc import Sequence

# In order of certainty: `grpo/seed42`, `grpo-s42`, `grpo_42`.
_SEEDS = [
    re.compile(r"[\W_]*seed[\s_=:-]?(\d{1,18})(?!\d)", re.IGNORECASE),
    re.compile(r"(?:^|[\W_]+)s(\d{1,18})(?![^\W_])", re.IGNORECASE),
    re.compile(r"[\W_]*(?<!\d)(\d{1,18})$"),
]


def split_seed(name: str) -> tuple[str, int | None]:
    """The name without its seed, and the seed. A name with no number keeps only its folder."""
    for pattern in _SEEDS:
        if found := pattern.search(name):
            return (name[: found.start()] + name[found.end() :]).strip("/_- "), int(found[1])
    return name.rpartition("/")[0], None


def methods(names: Sequence[str]) -> dict[str, str]:
    """Each run's method, or "" for all where the names show only one."""
    parts = {name: split_seed(name) for name in names}
    sizes = Counter(method for method, _ in parts.values())
    seeds = [seed for _, seed in parts.values() if seed is not None]
    # Names that all differ, as they do with a time in them, are one method unless a seed comes twice.
    if len(sizes) <= 1 or (max(sizes.values()) == 1 and len(set(seeds)) == len(seeds)):
        return dict.fromkeys(names, "")
    return {name: method or "other runs" for name, (method, _) in parts.items()}
