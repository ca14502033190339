"""A group is the runs that differ only in their seed. Only the runs of one group are ever pooled."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache

from holdlight.v1.trainer_pb2 import RunInfo
from holdlight_sidecar.scores.run_names import methods, split_seed

MOST_NAMED_SETTINGS, LONGEST_NAMED_VALUE = 3, 24
# Settings that name a seed, a place for output, or the time and place of one launch.
_OF_ONE_LAUNCH = re.compile(
    r"(^|[._-])(seeds?([._-].*)?|random_state|timestamp|date|(start(ed)?|launch(ed)?|created)_(at|time)"
    r"|(out|outputs?|save|logs?|logging|cache|results?|run|work|tmp|exp|experiment)_(dir|path|folder|file|root)"
    r"|(run|job|trial|exp|experiment|hub_model)_(id|name)|(wandb|mlflow|tensorboard)([._].*)?|hostname|port|pid)$"
    r"|^time$",
    re.IGNORECASE,
)
# A date alone may be a model's version, so only one with a time of day is taken for a launch's.
_TIME = re.compile(r"20\d\d[-_/]?[01]\d[-_/]?[0-3]\d[-_T/ ]?[0-2]\d([-_:]?[0-5]\d){1,2}(\.\d+)?")
# `seed_prompt` and the like are what a search starts from.
_A_STARTING_POINT = re.compile(
    r"seed[._-](prompt|candidate|model|data|text|instruction|program)", re.IGNORECASE
)


def settings_of(info: RunInfo) -> Mapping[str, str]:
    """What a run was trained with, less all that differs between the seeds of one method."""
    return _settings(info.SerializeToString(deterministic=True))


def seeds_in(config: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in config.items() if re.search(r"seed|random_state", name, re.I)}


def same_method(one: RunInfo, other: RunInfo) -> bool:
    return one.group == other.group and settings_of(one) == settings_of(other)


def group_names(runs: Sequence[RunInfo]) -> Sequence[str]:
    """The name of each run's group, or the empty string where they are all of one that has no name."""
    # The fold asks at every turn, and a trainer can have thousands of settings.
    return _group_names(tuple(info.SerializeToString(deterministic=True) for info in runs))


@lru_cache(maxsize=4096)
def _settings(serialized: bytes) -> Mapping[str, str]:
    info = RunInfo.FromString(serialized)
    own_seed = re.compile(rf"(?<![a-z])(seed[_=-]?|s){info.seed}(?!\d)", re.IGNORECASE)
    prompt = info.prompt and hashlib.sha256(info.prompt.encode()).hexdigest()[:8]
    start = {"model": info.model.rstrip("/").rpartition("/")[2], "starting prompt": prompt}
    return {name: value for name, value in start.items() if value} | {
        name: own_seed.sub("seed", _TIME.sub("", value))
        for name, value in info.config.items()
        if not _OF_ONE_LAUNCH.search(name) or _A_STARTING_POINT.search(name)
    }


@lru_cache(maxsize=64)
def _group_names(serialized: tuple[bytes, ...]) -> Sequence[str]:
    runs, settings = list(map(RunInfo.FromString, serialized)), list(map(_settings, serialized))
    names = [_TIME.sub("", info.name).strip("/_- ") or info.name for info in runs]
    by_name = methods(sorted({name for name, info in zip(names, runs, strict=True) if not info.group}))
    labels = [info.group or by_name[name] for name, info in zip(names, runs, strict=True)]
    for family in _parted(range(len(runs)), labels.__getitem__):
        variants = _parted(family, lambda run: frozenset(settings[run].items()))
        described = _differences([settings[variant[0]] for variant in variants])
        for variant, difference in zip(variants, described, strict=True):
            own = _by_names([names[run] for run in variant], [runs[run] for run in variant])
            for run, name in zip(variant, own, strict=True):
                labels[run] = " ".join(
                    filter(None, [labels[run] if labels[run] != name else "", name, difference])
                )
    return [label or "other runs" for label in labels] if len(set(labels)) > 1 else labels


def _parted(runs: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def _differences(variants: Sequence[Mapping[str, str]]) -> list[str]:
    """For each variant of a method, the settings that set it apart, such as `lr=1e-05`."""
    keys = sorted({key for one in variants for key in one if any(one[key] != v.get(key) for v in variants)})
    named = [
        " ".join(
            f"{key}={each.get(key, 'unset')[-LONGEST_NAMED_VALUE:]}" for key in keys[:MOST_NAMED_SETTINGS]
        )
        for each in variants
    ]
    if len(set(named)) < len(named):
        return [f"{name} #{number}" for number, name in enumerate(named, 1)]
    return named


def _by_names(names: Sequence[str], runs: Sequence[RunInfo]) -> list[str]:
    """What still parts runs that have one group and one config.

    Their names do if a seed comes twice, or if several seeds share a name and no group is given.
    """
    seeds = [info.seed for info in runs if info.HasField("seed")]
    stems = []
    for name, info in zip(names, runs, strict=True):
        stem, seed = split_seed(name, names)
        # A bare number that is not the run's seed may be a setting.
        is_seed = seed is not None and (seed == info.seed or split_seed(name, ())[1] is not None)
        stems.append(stem if is_seed else name)
    names_a_method = not runs[0].group and len(set(names)) < len(names) == len(seeds)
    parted = len(set(stems)) > 1 and (len(set(seeds)) < len(seeds) or names_a_method)
    return stems if parted else [""] * len(names)
