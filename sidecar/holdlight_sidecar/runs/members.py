"""Who is in a sweep: each seed once, however often it was launched, and each entered prompt."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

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
    for run in sorted(sweep.runs, key=lambda run: run.begun_seq):
        if run.entered:
            found[run.info.name] = Member("", None, run)
        elif run.seed is None:
            found[run.id, None] = Member("", None, run)
        elif run.seed not in sweep.launches:
            found[run.info.name, run.seed] = Member("", run.seed, run)
        elif run.begun_seq > sweep.launches[run.seed].seq:
            member = found[run.seed]
            # A trainer may open a second run, for rollouts alone.
            if member.run is None or _has_policy(run) or not _has_policy(member.run):
                member.run = run
    ordered = sorted(found.values(), key=lambda each: (each.entered, each.seed is None, each.seed or 0))
    _name(ordered)
    return ordered


def _has_policy(run: RunState) -> bool:
    return bool(run.announced or run.submitted)


def _name(ordered: list[Member]) -> None:
    """By the run's name where that tells them apart, else by seed, else by label."""
    names = Counter(each.run.info.name for each in ordered if each.run)
    seeds = Counter(each.seed for each in ordered)
    taken = {BASELINE}
    for each in sorted(ordered, key=lambda each: not each.entered):
        choices = [each.run.label, each.run.id] if each.run else [f"seed-{each.seed}#1"]
        if each.seed is not None and seeds[each.seed] == 1:
            choices.insert(0, f"seed-{each.seed}")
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


def duplicates_among(seeds: Sequence[Member]) -> list[list[str]]:
    return duplicates(
        {each.name: opening(fingerprints_of(each), each.run.ended) for each in seeds if each.run}
    )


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
