"""The members of a sweep are each seed once, however often it was launched, and each entered prompt."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from holdlight_sidecar.runs.groups import group_names, same_method, settings_of
from holdlight_sidecar.runs.lineage import Fingerprint, duplicates, duplicates_sentence, opening
from holdlight_sidecar.runs.state import Launches, RunState, SweepState

BASELINE = "baseline"


@dataclass
class Member:
    """A member is one seed of a sweep, or one entered prompt."""

    name: str
    seed: int | None
    run: RunState | None
    """None until its latest launch connects."""
    launches: Launches | None = None
    """None unless `holdlight sweep` runs it."""
    group: str = ""
    """The name of the runs that differ from it only in their seed."""

    @property
    def entered(self) -> bool:
        return self.run is not None and self.run.entered

    @property
    def over(self) -> bool:
        """A client says that its run has ended even after a crash, so the launcher has the last word."""
        if self.launches and self.launches.count:
            return self.launches.exit is not None
        return self.run is not None and self.run.ended


def members(sweep: SweepState) -> list[Member]:
    """The sweep's seeds in order, and then its entries."""
    found: dict[object, Member] = {
        seed: Member("", seed, None, launches) for seed, launches in sweep.launches.items()
    }
    for run in sorted(sweep.runs, key=lambda run: run.current.begun_seq):
        if run.entered:
            found[run.info.name] = Member("", None, run)
        elif run.seed is None:
            found[run.id, None] = Member("", None, run)
        elif run.seed not in sweep.launches:
            _add_launch(found, (run.info.name, run.seed), run)
        elif run.current.begun_seq > sweep.launches[run.seed].seq:
            member = found[run.seed]
            # A trainer may open a second run, for rollouts alone or for another method.
            if member.run and _has_policy(member.run) and not _replaces(run, member.run):
                if _has_policy(run):
                    _add_launch(found, (run.info.name, run.seed), run)
            elif member.run is None or _has_policy(run) or not _has_policy(member.run):
                member.run = run
    ordered = sorted(found.values(), key=lambda each: (each.entered, each.seed is None, each.seed or 0))
    seeds = [(each, each.run.info) for each in ordered if each.run and not each.entered]
    for (each, _), group in zip(seeds, group_names([info for _, info in seeds]), strict=True):
        each.group = group
    _name(ordered)
    return ordered


def _add_launch(found: dict[object, Member], key: tuple[object, ...], run: RunState) -> None:
    while (earlier := found.get(key)) and earlier.run and not _replaces(run, earlier.run):
        key = (*key, "another method")
    found[key] = Member("", run.seed, run)


def _replaces(run: RunState, earlier: RunState) -> bool:
    """Whether a second launch of a seed stands for the first. One with other settings is another method."""
    return bool(earlier.failure) or same_method(run.info, earlier.info)


def _has_policy(run: RunState) -> bool:
    return bool(run.checkpoints or run.submitted)


def _name(ordered: list[Member]) -> None:
    """Names each member after its run where that tells them apart, else by its group and seed."""
    names = Counter(each.run.info.name for each in ordered if each.run)
    seeds = Counter((each.group, each.seed) for each in ordered)
    several_groups = len({each.group for each in ordered if each.group}) > 1
    taken = {BASELINE}
    for each in sorted(ordered, key=lambda each: not each.entered):
        choices = [each.run.label, each.run.id] if each.run else [f"seed-{each.seed}#1"]
        if each.seed is not None and seeds[each.group, each.seed] == 1:
            group = f"{each.group}/" if several_groups and each.group else ""
            choices.insert(0, f"{group}seed-{each.seed}")
        if each.run and (names[each.run.info.name] == 1 or each.entered):
            choices.insert(0, each.run.info.name)
        each.name = next((name for name in choices if name not in taken), choices[-1])
        taken.add(each.name)


def fingerprints_of(member: Member) -> list[Fingerprint]:
    """A search's own rounds, else its rollouts."""
    if (run := member.run) is None:
        return []
    # Before its first round a prompt search may log rollouts of the starting prompt, which every seed shares.
    searching = run.winner is not None and run.winner.is_prompt and not run.ended
    return (run.rounds if run.rounds or searching else run.rollout_rounds).whole(run.ended)


def by_group(seeds: Sequence[Member]) -> dict[str, list[Member]]:
    groups: dict[str, list[Member]] = {}
    for each in seeds:
        groups.setdefault(each.group, []).append(each)
    return groups


def duplicates_among(seeds: Sequence[Member]) -> list[list[str]]:
    """The seeds that began identically. Two methods at one seed are meant to, so groups are taken apart."""
    openings = (
        {each.name: opening(fingerprints_of(each), each.run.ended) for each in group if each.run}
        for group in by_group(seeds).values()
    )
    return [names for each in openings for names in duplicates(each)]


def note_progress(sweep: SweepState, run: RunState, seq: int) -> None:
    """Look for duplicates, if this run has changed in a way that can make or unmake one. Few events do."""
    began = opening(fingerprints_of(Member("", run.seed, run)), run.ended)
    before, now = sweep.progress.get(run.id), (began, _has_policy(run), run.life, run.current.number)
    if now != before:
        sweep.progress[run.id] = now
        twins = sweep.began_alike.setdefault((began, frozenset(settings_of(run.info).items())), set())
        twins.add(run.id)
        if sweep.duplicates or (began and len(twins) > 1):
            note_duplicates(sweep, seq)


def note_duplicates(sweep: SweepState, seq: int) -> None:
    """Tell the trainers, and take it back if a late part of a round, or a new launch, sets them apart."""
    seeds = members(sweep)
    groups = duplicates_among(seeds)
    if (said := list(map(duplicates_sentence, groups))) == sweep.duplicates:
        return
    for run in sweep.runs:
        run.duplicate = False
        if run.notice in sweep.duplicates:
            run.notice = ""
    runs = {each.name: each.run for each in seeds if each.run}
    for names, sentence in zip(groups, said, strict=True):
        for name in names:
            runs[name].duplicate, runs[name].notice = True, sentence
    sweep.duplicates, sweep.duplicates_seq = said, seq
