import pytest

from folding import Folding
from holdlight_sidecar.runs.members import members
from holdlight_sidecar.sweeps.logged import lineage


@pytest.fixture
def log():
    folding = Folding(engine="none")
    for seed, run in enumerate("ab"):
        folding.start(run, seed=seed)
    return folding


def told(log):
    return lineage(members(log.state.sweeps["s"]), set())


@pytest.mark.parametrize(
    ("a", "b", "duplicate", "parted_at", "independent"),
    [
        ("x:p y:q z:r", "u:s v:t w:u", False, 1, True),
        ("x:p x:q x:r", "x:s x:t x:u", False, 1, True),  # the same cases, other proposals
        ("x:p y:q z:r", "x:p y:q z:r", True, None, False),
        ("x:p y:q z:r", "x:p y:q w:u", True, 3, False),
        ("x:p y:q", "x:p y:q z:r", True, None, False),
        ("x:p y:q z:r", "u:s v:t z:r", False, 1, False),
        ("x:p y:q", "u:s v:t w:u", False, 1, None),
        ("x: y:q z:r", "x: y:t w:u", False, 2, False),  # nothing proposed at first
        ("x: y: z:", "x: y: z:", True, None, False),
        (": : :", ": : :", False, None, None),
    ],
)
def test_where_runs_part(log, a, b, duplicate, parted_at, independent):
    for run, rounds in (("a", a), ("b", b)):
        for step, each in enumerate(rounds.split()):
            log.round(run, 10 * step, *each.split(":"))
    log.end("a", "b")
    found = told(log)
    assert (bool(found.duplicates), found.parted_at, found.independent) == (duplicate, parted_at, independent)
    assert bool(log.sweep.duplicates) == duplicate


def test_duplicates_are_told_once_round_one_is_whole_and_ranks_add_up(log):
    for run, shares in (("a", ["xy", "z"]), ("b", ["z", "y", "x"])):
        for share in shares:
            log.round(run, 1, share, share.upper(), kind="rollouts_logged")
    log.round("a", 2, "u", "U", kind="rollouts_logged")
    assert not log.sweep.duplicates
    log.round("b", 2, "v", "V", kind="rollouts_logged")
    [sentence] = log.sweep.duplicates
    assert "a and b are duplicates" in sentence
    assert "temperature 0" in sentence
    assert [run.notice for run in log.state.runs.values()] == [sentence] * 2
    log.round("b", 1, "a slow rank", "W", kind="rollouts_logged")
    assert not any([log.sweep.duplicates, *(run.notice or run.duplicate for run in log.state.runs.values())])


def test_a_searchs_own_rounds_come_before_its_rollouts(log):
    for run in "ab":
        log.prompt(run, 0)
        for step in (0, 1):
            log.round(run, step, "x", "X", kind="rollouts_logged")
    assert not log.sweep.duplicates
    for run in "ab":
        log.round(run, 1, "x", run)
    log.end("a", "b")
    assert told(log).parted_at == 1


def test_an_abandoned_attempts_rounds_leave(log):
    for step, each in enumerate("uvw"):
        log.round("a", step, each, each)
    log.log("a", 0, attempt_started={})
    for run in "ab":
        for step, each in enumerate("xy"):
            log.round(run, step, each, each)
    log.end("a", "b")
    assert (told(log).duplicates, told(log).parted_at) == ([["a", "b"]], None)
