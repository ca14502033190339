import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from holdlight_sidecar.stats.hold import Design, Monitor, Read, backtest


def coins(levels, cases=200, seed=0):
    """Binary scores whose means are the levels, on cases of unequal difficulty."""
    rng = np.random.default_rng(seed)
    latent = 0.85 * rng.standard_normal(cases) + 0.5 * rng.standard_normal((len(levels), cases))
    ranks = latent.argsort(axis=1).argsort(axis=1)
    return (ranks < np.round(np.array(levels)[:, None] * cases)).astype(float)


def full(scores):
    return Read(np.ones(len(scores), bool), scores)


def verdicts(scores, **design):
    return [verdict for _, verdict in backtest(Design(scores.shape[1], **design), range(len(scores)), scores)]


def states(scores, **design):
    return [verdict.state for verdict in verdicts(scores, **design)]


def feed(monitor, scores, first=0):
    for step, row in enumerate(scores, first):
        verdict = monitor.judge(step, full(row))
        monitor.record(step, full(row), verdict.state, verdict.since_step)
    return verdict


@pytest.mark.parametrize(
    ("levels", "last_good"),
    [([0.38, 0.75, 0.71, 0.75, 0.16], 3), ([0.41, 0.89, 0.04], 1), ([0.3] * 9 + [0.85, 0.35], 9)],
)
def test_a_collapse_holds_on_the_read_that_shows_it(levels, last_good):
    *before, last = verdicts(coins(levels, 128))
    assert "hold" not in [verdict.state for verdict in before]
    assert (last.state, last.reason, last.since_step) == ("hold", "fell", len(levels) - 1)
    assert (last.good_steps[0], last.gain) == (last_good, "lost")
    assert last.fall.low < levels[-1] - max(levels) < last.fall.high < 0


@pytest.mark.parametrize("good_reads", [1, 3, 100])
def test_twenty_cases_that_all_fall_hold_though_their_variance_is_zero(good_reads):
    assert states(np.array([[1.0] * 20] * good_reads + [[0.0] * 20]))[-1] == "hold"


def test_identical_reads_clear_only_a_set_large_enough_to_have_shown_a_drop():
    small, large = (verdicts(np.ones((2, cases)))[-1] for cases in (20, 100))
    assert (small.state, small.reason, small.samples_needed) == ("unresolved", "too_few_cases", None)
    assert large.state == "clear"
    assert states(np.ones((2, small.cases_needed)))[-1] == "clear"


def test_a_read_with_no_success_is_no_proof_where_successes_are_rare():
    scores = (np.random.default_rng(0).random((30, 40)) < 0.08).astype(float)
    scores[-1] = 0
    assert "hold" not in states(scores)


def test_about_five_percent_of_flat_runs_ever_hold():
    rng = np.random.default_rng(1)
    runs = [(rng.random((5, 200)) < rng.random(200)).astype(float) for _ in range(600)]
    # The central 99% of what a rate of 4.4% gives: too few would mean that power is being left unused.
    assert 14 <= sum("hold" in states(run, planned_reads=5) for run in runs) <= 40


def test_a_small_fall_from_the_top_of_a_steep_climb_holds_at_once():
    rng = np.random.default_rng(3)
    levels = np.array([0.4, 0.52, 0.6, 0.66, 0.7, 0.73, 0.61])[:, None]
    runs = [(rng.random(128) + rng.normal(0, 0.05, (7, 128)) < levels).astype(float) for _ in range(40)]
    assert sum(states(run, planned_reads=8)[-1] == "hold" for run in runs) >= 32


def test_a_fall_just_over_the_tolerance_holds_on_a_large_set_although_the_reference_lags_the_climb():
    rng, held = np.random.default_rng(5), 0
    levels = 0.5 + 0.01 * np.arange(10)
    for _ in range(100):
        luck = rng.random(3000) + rng.normal(0, 0.2, (13, 3000))
        scores = (luck < np.append(levels, [levels[-1] - 0.06] * 3)[:, None]).astype(float)
        held += "hold" in states(scores, planned_reads=13)[10:]
    assert held >= 88


def test_few_reads_that_fell_from_the_top_of_a_slow_climb_are_clear():
    rng, cleared = np.random.default_rng(4), 0
    levels = 0.5 + 0.005 * np.arange(12)
    for _ in range(300):
        *past, last = (rng.random((13, 1000)) < np.append(levels, levels[-1] - 0.05)[:, None]).astype(float)
        monitor = Monitor(Design(1000))
        for step, row in enumerate(past):
            monitor.record(step, full(row), "clear")
        cleared += monitor.judge(12, full(last)).state == "clear"
    assert cleared <= 22


def test_a_missed_fall_from_a_brief_peak_is_not_clear_later():
    monitor = Monitor(Design(500))
    *past, last = coins([0.4, 0.52, 0.6, 0.66, 0.69, 0.72, 0.67, 0.67, 0.67, 0.685], 500)
    for step, row in enumerate(past):
        monitor.record(step, full(row), "unresolved")
    verdict = monitor.judge(9, full(last))
    assert (verdict.state, verdict.versus_reference.low < -0.05) == ("unresolved", True)


def test_a_run_that_overruns_its_plan_can_still_hold():
    assert states(coins([0.7] * 30 + [0.4]), planned_reads=5)[-2:] == ["clear", "hold"]


def test_an_unresolved_verdict_agrees_with_its_figures():
    rng, reasons = np.random.default_rng(5), set()
    for cases in (60, 150, 500, 2000):
        levels = 0.4 + np.cumsum(rng.normal(0.005, 0.02, 40))
        for verdict in verdicts((rng.random((40, cases)) < levels[:, None]).astype(float))[1:]:
            change, gain = verdict.versus_reference, verdict.versus_baseline
            assert verdict.gain_pending == (gain.low > 0 and verdict.gain != "shown")
            assert verdict.gain != "shown" or ((verdict.sustained_gain or gain).low > 0 and gain.delta > 0)
            assert verdict.reason != "fell" or verdict.fall.high < 0
            if verdict.state == "unresolved":
                reasons.add(verdict.reason)
                assert change.low <= -0.05
                assert verdict.reason == "possible_fall" or verdict.cases_needed
                assert verdict.cases_needed is None or verdict.cases_needed > cases
                assert change.high >= 0 or verdict.reason == "possible_fall"
    assert reasons == {"too_few_cases", "possible_fall"}


def test_a_set_at_the_floor_is_not_clear_until_it_leaves_it():
    found = verdicts(coins([0.0, 0.0, 0.01, 0.3], 400))
    assert [verdict.reason for verdict in found[1:]] == ["at_floor", "at_floor", "within_tolerance"]


@pytest.mark.parametrize(
    ("fall", "patience", "waiting"),
    [
        ([0.3], None, [0]),
        ([0.45, 0.45], None, [1, 0]),
        ([0.45, 0.52, 0.6], None, [1, None, None]),
        (list(np.arange(0.55, 0.65, 0.012)), None, [5, 4, *[None] * 7]),
        ([0.6] * 7, None, [5, 4, 3, 2, 1, 0, 0]),
        ([0.6, 0.6, 0.67, 0.6, 0.1], None, [5, 4, None, None, 0]),
        ([0.6] * 3, 3, [2, 1, 0]),
        ([0.6], 1, [0]),
        ([0.1], 9, [0]),
    ],
)
def test_a_hold_is_a_stop_on_a_collapse_or_once_it_has_lasted(fall, patience, waiting):
    found = verdicts(coins([0.7] * 6 + fall, 1500), patience=patience)
    assert not any(verdict.stop or verdict.reads_until_stop for verdict in found[:6])
    assert [(v.state, v.stop, v.reads_until_stop) for v in found[6:]] == [
        ("hold", reads == 0, reads or None) for reads in waiting
    ]


def test_losing_most_of_a_low_score_is_a_stop_and_a_failed_read_does_not_undo_it():
    scores = coins([0.2] * 3 + [0.03] * 2, 500)
    scores[-1] = np.nan
    assert [verdict.stop for verdict in verdicts(scores)] == [False] * 3 + [True] * 2


@pytest.mark.parametrize("levels", [[0.5, 0.26, 0.27, 0.45, 0.6], [0.07, 0.01, 0.02, 0.1, 0.3]])
def test_a_run_that_dips_while_it_learns_a_format_is_held_and_not_stopped(levels):
    found = verdicts(coins(levels, 800))
    assert (found[1].state, found[-1].state) == ("hold", "clear")
    assert not any(verdict.stop for verdict in found)


def wobbling(rng, reads, cases, wobble):
    levels = [rng.normal(0, wobble)]
    while len(levels) < reads:
        levels.append(levels[-1] / 2 + rng.normal(0, wobble * 0.75**0.5))
    return (rng.random(cases) + rng.normal(0, 0.2, (reads, cases)) < 0.55 + np.c_[levels]).astype(float)


def test_a_large_set_does_not_take_a_wobble_for_a_fall():
    rng = np.random.default_rng(0)
    runs = [verdicts(wobbling(rng, 20, 3000, 0.015), planned_reads=20) for _ in range(40)]
    assert sum(any(verdict.state == "hold" for verdict in run) for run in runs) <= 8
    assert not any(verdict.stop for run in runs for verdict in run)


@pytest.mark.parametrize(
    ("levels", "trend"),
    [
        ([0.3, 0.5], None),
        (np.linspace(0.3, 0.7, 20), "rising"),
        (np.linspace(0.7, 0.4, 20), "falling"),
        ([0.2, 0.4, 0.55] + [0.6] * 25, "level"),
        (np.linspace(0.5, 0.54, 16), None),
    ],
)
def test_the_trend_says_where_the_last_reads_are_going(levels, trend):
    assert verdicts(coins(levels, 1000))[-1].trend == trend


def test_the_trend_of_a_flat_run_on_a_small_set_seldom_changes():
    rng = np.random.default_rng(0)
    trends = np.array([[v.trend for v in verdicts(wobbling(rng, 40, 200, 0.007))] for _ in range(20)])
    assert np.mean(trends[:, 1:] != trends[:, :-1]) < 0.1


def test_earlier_reads_show_no_gain_for_a_read_that_gave_it_back():
    *_, before, last = verdicts(coins([0.3] + [0.7] * 10 + [0.3], 24))
    assert (before.gain, last.gain != "shown") == ("shown", True)


def test_a_relapse_straight_after_a_recovery_holds_again():
    found = states(coins([0.7] * 8 + [0.3] * 4 + [0.7] + [0.62] * 4, 500))
    assert (found[12] != "hold", found[-1]) == (True, "hold")


def grown(levels, added, missing=0.0):
    """A thousand cases, and from the fourth read a thousand more at another level."""
    scores = np.hstack([coins(levels, 1000), coins([added] * len(levels), 1000, seed=1)])
    scores[:3, 1000:] = np.nan
    present = ~np.isnan(scores)
    scores[-1, np.random.default_rng(0).random(2000) < missing] = np.nan
    return [verdict for _, verdict in backtest(Design(2000), range(len(levels)), scores, present)]


def test_a_set_that_grew_does_not_make_missing_cases_usual():
    *_, before, last = grown([0.6] * 6, 0.6, missing=0.45)
    assert (before.state, last.state, last.reason) == ("clear", "unresolved", "unscorable")


@pytest.mark.parametrize("added", [0.1, 0.95])
def test_harder_or_easier_cases_that_join_are_no_fall_and_hide_none(added):
    *before, last = grown([0.6] * 8 + [0.3], added)
    assert {verdict.state for verdict in before[1:]} == {"clear"}
    assert (last.state, last.since_step, last.good_steps[0]) == ("hold", 8, 7)


def test_a_first_block_shows_a_collapse_and_nothing_less():
    scores, monitor = coins([0.75] * 5 + [0.68, 0.1], 500), Monitor(Design(500))
    assert not monitor.early_blocks()
    feed(monitor, scores[:5])
    asked, larger = (np.isin(np.arange(500), block) for block in monitor.early_blocks())
    assert (asked.sum(), larger.sum(), larger[asked].all()) == (64, 128, True)
    assert [monitor.collapsed(Read(asked, row)) for row in scores[4:]] == [False, False, True]
    assert monitor.judge(5, Read(asked, scores[6])).stop


def test_few_reads_that_fell_by_the_tolerance_are_clear():
    rng = np.random.default_rng(2)
    runs = [(rng.random((4, 1000)) < [[0.6], [0.6], [0.6], [0.55]]).astype(float) for _ in range(200)]
    assert sum(states(run)[-1] == "clear" for run in runs) <= 15


def test_a_small_drop_shows_over_several_reads_and_the_hold_stays():
    found = verdicts(coins([0.6] * 20 + [0.545] * 40, 500))
    first = [verdict.state for verdict in found].index("hold")
    assert 20 < first < 30
    assert {verdict.state for verdict in found[first:]} == {"hold"}
    assert {verdict.since_step for verdict in found[first:]} == {20}
    assert max(found[-1].good_steps) < 20


def test_a_real_drop_inside_the_tolerance_is_clear_and_loses_a_small_gain():
    found = verdicts(coins([0.5, 0.52, 0.52, 0.5, 0.5], 50_000))
    assert [(verdict.state, verdict.gain) for verdict in found[2:]] == [
        ("clear", "shown"),
        ("clear", "lost"),
        ("clear", "lost"),
    ]


def test_recovery_lifts_a_hold_and_the_fallen_reads_are_never_good():
    found = verdicts(coins([0.7] * 6 + [0.3] * 4 + [0.7] * 10, 400))
    assert [verdict.state == "hold" for verdict in found[5:]] == [False] + [True] * 4 + [False] * 10
    assert not set(found[-1].good_steps) & {6, 7, 8, 9}


def test_a_partial_recovery_does_not_lift_a_hold():
    assert set(states(coins([0.7] * 6 + [0.2] * 2 + [0.62] * 30, 400))[6:]) == {"hold"}


@pytest.mark.parametrize("lost", [100, 1000])
def test_cases_that_become_unscorable_never_leave_a_clear(lost):
    scores = coins([0.6] * 50, 1000)
    scores[5:, :lost] = np.nan
    found = verdicts(scores)
    assert found[4].state == "clear"
    assert {(v.state, v.reason, v.unscorable) for v in found[5:]} == {
        ("unresolved", "unscorable", lost / 1000)
    }


def test_unscorable_cases_do_not_lift_a_hold():
    scores = coins([0.7] * 4 + [0.3] * 12, 400)
    scores[6:][scores[6:] == 0] = np.nan
    scores[-1] = np.nan
    assert set(states(scores)[4:]) == {"hold"}


def test_unscorable_cases_in_a_small_slice_do_not_lift_its_hold():
    scores = np.hstack([coins([0.6] * 12, 9900), coins([0.9] * 4 + [0.4] * 8, 100)])
    small = scores[6:, 9900:]
    small[small == 0] = np.nan
    scores[-1] = np.nan
    found = verdicts(scores, slices=[None] * 9900 + ["proofs"] * 100)
    assert {(verdict.state, verdict.slice) for verdict in found[4:]} == {("hold", "proofs")}


def test_copies_of_a_case_count_once_when_they_are_a_cluster():
    scores = coins([0.6, 0.6, 0.45], 20).repeat(30, axis=1)
    assert states(scores)[-1] == "hold"
    assert states(scores, clusters=np.arange(600) // 30)[-1] == "unresolved"


def test_a_fall_in_one_slice_holds_while_the_whole_rises():
    scores = np.hstack([coins([0.6] * 5 + [0.7], 900), coins([0.8] * 5 + [0.3], 100)])
    last = verdicts(scores, slices=["sums"] * 450 + [None] * 450 + ["proofs"] * 100)[-1]
    assert (last.state, last.reason, last.slice, last.good_steps[0]) == ("hold", "slice_fell", "proofs", 4)
    assert [part.name for part in last.slices] == ["proofs", "sums"]
    assert last.fall.delta == pytest.approx(-0.5)
    assert last.versus_reference.delta > 0
    assert last.slices[0].level == pytest.approx(0.3)


def test_evidence_is_in_the_users_units_and_direction():
    scores = coins([0.4, 0.8, 0.8, 0.3])
    plain, errors = (
        verdicts(scores)[-1],
        verdicts(10 - 8 * scores, low=2, high=10, higher_is_better=False)[-1],
    )
    assert (errors.state, errors.score, errors.reference) == ("hold", pytest.approx(7.6), pytest.approx(3.6))
    assert errors.versus_reference.low == pytest.approx(-8 * plain.versus_reference.high)
    assert errors.versus_baseline.delta == pytest.approx(0.8)
    assert errors.score_interval[0] < 7.6 < errors.score_interval[1]


def test_a_budget_is_kept_and_a_collapse_is_still_called_at_once():
    scores = coins([0.7] * 40 + [0.4], 400)
    reads, found = zip(*backtest(Design(400, budget=0.25), range(41), scores), strict=True)
    asked = np.array([read.asked for read in reads])
    assert asked[0].all()
    assert asked[:40].mean() <= 0.25
    assert np.ptp(asked[:40].sum(axis=0)) <= 1
    assert [verdict.state == "hold" for verdict in found] == [False] * 40 + [True]
    unseen_changed = np.where(asked, scores, 1 - scores)
    assert verdicts(unseen_changed, budget=0.25) == list(found)


def hard_and_long(seed, reads=24):
    """A third of the cases are seldom solved and take three times the tokens. Gives the true level too."""
    rng, hard = np.random.default_rng(seed), np.arange(300) < 100
    scores = (rng.random((reads, 300)) < np.where(hard, 0.01, 0.7)).astype(float)
    return scores, np.tile(np.where(hard, 300.0, 100.0), (reads, 1))


def test_a_budget_counts_tokens_and_spends_few_on_cases_that_are_never_solved():
    scores, tokens = hard_and_long(0, 40)
    reads = [read for read, _ in backtest(Design(300, budget=0.3), range(40), scores, tokens=tokens)]
    sampled = np.array([read.sampled for read in reads])
    assert (sampled * tokens).sum() <= 0.3 * tokens.sum()
    times = sampled[10:].sum(axis=0)
    assert times[:100].mean() < times[100:].mean() / 2
    assert all(read.weights is None or read.weights[read.asked].sum() == read.asked.sum() for read in reads)


def test_the_score_and_the_gain_are_unbiased_when_never_solved_cases_begin_to_be_solved():
    errors = []
    for seed in range(40):
        scores, tokens = hard_and_long(seed, 12)
        scores[-1, :100] = np.arange(100) % 2
        *_, (read, verdict) = backtest(Design(300, budget=0.5, seed=seed), range(12), scores, tokens=tokens)
        assert read.weights.max() > 1
        level, gain = scores[-1].mean(), scores[-1].mean() - scores[0].mean()
        errors.append((verdict.score - level, verdict.versus_baseline.delta - gain))
    assert np.abs(np.mean(errors, axis=0)).max() < 0.015


def test_a_monitor_rebuilt_by_record_alone_plans_and_judges_the_same():
    scores, design = coins([0.7] * 45 + [0.4] * 5 + [0.7] * 10), Design(200, budget=0.5)
    log = list(backtest(design, range(60), scores))
    for upto in (47, 59):
        rebuilt = Monitor(design)
        for step, (read, verdict) in enumerate(log[:upto]):
            rebuilt.record(step, read, verdict.state, verdict.since_step)
        assert log[upto][0].asked[rebuilt.plan()].all()
        assert rebuilt.judge(upto, log[upto][0]) == log[upto][1]


def test_excluded_cases_are_no_evidence():
    scores = np.hstack([np.ones((4, 100)), coins([0.5] * 4)])
    scores[3, :100] = 0
    assert states(scores)[-1] == "hold"
    monitor = Monitor(Design(300, excluded=range(100)))
    verdict = feed(monitor, scores)
    assert (verdict.reference, verdict.versus_reference.cases) == (pytest.approx(0.5), 200)
    assert verdict.state != "hold"
    assert monitor.plan().min() == 100


def test_an_acknowledgement_makes_the_present_level_the_reference():
    scores, monitor = coins([0.8] * 3 + [0.5] * 9 + [0.2], 1000), Monitor(Design(1000))
    verdict = feed(monitor, scores[:5])
    assert (verdict.state, verdict.reference_steps) == ("hold", (0, 2))
    monitor.acknowledge()
    verdict = feed(monitor, scores[5:12], 5)
    assert (verdict.state, verdict.reference) == ("clear", pytest.approx(0.5))
    assert feed(monitor, scores[12:], 12).since_step == 12


def test_a_logged_hold_is_believed_and_stands_until_evidence_lifts_it():
    scores, monitor = coins([0.8, 0.8, 0.79, 0.74, 0.8], 4000), Monitor(Design(4000))
    feed(monitor, scores[:2])
    monitor.record(2, full(scores[2]), "hold", 2)
    assert (monitor.holding, monitor.good_steps()) == (True, (1, 0))
    assert [feed(monitor, [scores[step]], step).state for step in (3, 4)] == ["hold", "clear"]


def test_looks_that_left_the_evidence_and_a_smaller_allowance_raise_the_bar():
    scores = np.array([[1.0] * 400, [0.0] * 13 + [1.0] * 387])
    design = Design(400, tolerance=0.02)
    monitors = Monitor(design), Monitor(design, looks=500), Monitor(replace(design, allowance=0.0002))
    assert [feed(monitor, scores).state for monitor in monitors] == ["hold", "unresolved", "unresolved"]


def test_a_slow_slide_still_finds_a_kept_checkpoint_from_before_it():
    levels = 0.7 - 0.0005 * np.maximum(np.arange(400) - 100, 0)
    monitor, disk = Monitor(Design(200)), ()
    for step, row in enumerate(coins(levels)):
        verdict = feed(monitor, [row], step)
        disk = monitor.worth_keeping([*disk, step])
        assert len(disk) <= 6
        if verdict.state == "hold":
            break
    assert verdict.state == "hold"
    assert disk[0] == next(good for good in verdict.good_steps if good in disk)
    assert levels[disk[0]] > 0.69


ACTIONS = st.one_of(
    st.tuples(st.just("read"), st.sampled_from([0.0, 0.2, 0.9, 1.0]), st.sampled_from([1, 2, 40])),
    st.tuples(st.sampled_from(["patchy", "logged", "acknowledge"]), st.floats(0, 1), st.just(1)),
)


@given(
    st.lists(ACTIONS, max_size=10),
    st.sampled_from([1, 3, 30]),
    st.sampled_from([0.1, 1.0]),
    st.integers(0, 3),
)
def test_any_course_of_events_gives_finite_verdicts(actions, cases, budget, extra):
    rng, case = np.random.default_rng(0), np.arange(cases)
    design = Design(cases, case // 2, [str(n) for n in case % 2], budget=budget)
    monitor = Monitor(replace(design, planned_reads=extra or None, excluded=case[:extra]), looks=extra)
    step = 0
    for action, share, times in actions:
        if action == "acknowledge":
            monitor.acknowledge()
            continue
        for _ in range(times):
            read = full((rng.random(cases) < share).astype(float))
            if action != "read":
                read = Read(rng.random(cases) < 0.5, np.where(rng.random(cases) < share, np.nan, read.scores))
            assert not read.asked[monitor.plan(read)].any()
            verdict = monitor.judge(step, read)
            json.dumps(asdict(verdict), allow_nan=False)
            assert verdict.state == "hold" or not (verdict.stop or verdict.reads_until_stop)
            if verdict.since_step is not None:
                assert all(good < verdict.since_step for good in verdict.good_steps)
            if action == "logged":  # a state that the rule would not give now
                monitor.record(step, read, "clear" if monitor.holding else "hold", int(step * share))
            else:
                monitor.record(step, read, verdict.state, verdict.since_step)
            step += 1
        assert len(monitor.worth_keeping(range(step))) <= 6
