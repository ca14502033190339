import json
from functools import partial

import pytest

from holdlight_sidecar.log.queries import latest_events, latest_rollouts
from holdlight_sidecar.runs.names import matching_runs
from holdlight_sidecar.views.cases import EVERY_CHANGE, compare_cases
from holdlight_sidecar.views.figures import lag
from holdlight_sidecar.views.overview import RECENT_READS, overview
from holdlight_sidecar.views.prompts import question, turns
from holdlight_sidecar.views.read_model import ReadModel, timeline
from holdlight_sidecar.views.timeline import reward_parts
from holdlight_sidecar.views.wear import wear
from views.scripted_log import Script, answers, write_sweep


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_sweep(tmp_path_factory.mktemp("sweep")).source


def flips(source, run, **options):
    history = timeline(source, run)
    return compare_cases(source, history, history.latest_read(), **options)


def test_lag_counts_from_the_latest_read_that_is_still_evidence(source):
    lags = {run.label: lag(run) for run in overview(source).runs.values()}
    assert lags == {"grpo-1": 0, "grpo-2": 2, "grpo-3": 0}


def test_sweeps_keep_the_order_of_seeds_not_of_scores(source):
    assert [run.seed for run in overview(source).sweeps()["brevity"]] == [1, 2, 3]


def test_a_long_run_a_relaunch_and_an_unfinished_read(tmp_path):
    with Script(tmp_path) as log:
        log.start("first", name="job")
        for step in range(RECENT_READS + 5):
            log.read("first", step, answers(20)[:2])
        log.start("second", name="job")
        log.sample("second", 7, answers(20)[:10], planned=40)
    summary = overview(log.source)
    assert [read.step for read in summary.runs["first"].target.reads[-RECENT_READS:]] == list(
        range(5, RECENT_READS + 5)
    )
    reading = summary.progress
    assert (reading.run_id, reading.step, reading.samples, reading.planned) == ("second", 7, 10, 40)
    found = [matching_runs(summary.runs.values(), name) for name in ("job", "job#1", "job#2", "other")]
    assert [[run.id for run in runs] for runs in found] == [["first", "second"], ["first"], ["second"], []]


def test_a_resume_abandons_later_steps_from_then_on(source):
    history = timeline(source, "grpo-2")
    [resume] = history.resumes
    assert [each.step for each in history.moments if each.abandoned_at == resume.seq] == [20, 24]
    assert [each.step for each in history.rewards if each.abandoned_at] == list(range(17, 25))
    assert [(each.resumes, each.mean) for each in history.rewards if each.step == 22][1] == (1, 0.5)
    assert [step for step, _ in reward_parts(source, history)["brevity"]] == list(range(23))
    assert history.latest_read(resume.seq - 1).step == 24
    assert history.latest_read(resume.seq + 1).step == 16


def test_records_seen_twice_count_once(source):
    twice = ReadModel(source, ["grpo-1"], timelines=True)
    for batch in source.records():
        for record in batch:
            twice.apply(record)
    assert twice.timelines["grpo-1"].moments == timeline(source, "grpo-1").moments


def test_flipped_cases_have_both_completions_and_steady_cases_come_first(source):
    found = flips(source, "grpo-1")
    assert found.counts == {"worse": 27, "same": 13}
    assert [case.case_id for case in found.cases] == [f"sum-{index}" for index in range(3, 30)]
    first, last = found.cases[0], found.cases[-1]
    assert (first.prompt, first.answer, first.usual, last.usual) == ("What is 16 + 17?", "33", 1, 0.5)
    assert (first.before.step, first.before.completion) == (16, "The sum of 16 and 17 is 33.")
    assert (first.now.step, first.now.score) == (24, 0)
    assert [case.case_id for case in found.cases if case.leaked] == ["sum-4"]
    assert [each.name for each in timeline(source, "grpo-1").moments[-1].issued.slices] == ["carry", "plain"]


def test_search_filter_and_limit_leave_the_counts_whole(source):
    found = flips(source, "grpo-1", search="SUM OF 16 AND 17")
    assert [case.case_id for case in found.cases] == ["sum-3"]
    found = flips(source, "grpo-1", changes=EVERY_CHANGE, limit=5)
    assert (len(found.cases), found.matching) == (5, 40)
    found = flips(source, "grpo-1", search="%' OR 1=1 --")
    assert (found.cases, found.matching, found.counts.total()) == ([], 0, 40)


@pytest.mark.parametrize(("lower_is_better", "change"), [(False, "worse"), (True, "better")])
def test_several_samples_budgets_and_lost_scores(tmp_path, lower_is_better, change):
    def rows(**cases):
        return [
            {"case_id": case, "sample": sample, "score": score, "completion": f"{case} scored {score}"}
            for case, scores in cases.items()
            for sample, score in enumerate(scores)
        ]

    with Script(tmp_path, lower_is_better) as log:
        log.start("run")
        log.read("run", 0, rows(mixed=[1, 1], lost=[1], skipped=[1], reordered=[0.1, 0.2, 0.3]))
        log.read("run", 1, rows(mixed=[0.5, 1], lost=[1]))
        log.read("run", 2, rows(mixed=[0.5, 0], lost=[None], skipped=[0], reordered=[0.3, 0.2, 0.1], new=[1]))
    found = {case.case_id: case for case in flips(log.source, "run", changes=EVERY_CHANGE).cases}
    assert {name: case.change for name, case in found.items()} == {
        "mixed": change,
        "skipped": change,
        "lost": "unscorable",
        "reordered": "same",
        "new": "unpaired",
    }
    mixed = found["mixed"]
    assert (mixed.before.score, mixed.now.score) == (0.75, 0.25)
    assert (mixed.before.completion, mixed.now.completion) == ("mixed scored 1", "mixed scored 0")
    assert (mixed.before.step, found["skipped"].before.step, found["new"].before) == (1, 0, None)


def test_wear_counts_rollbacks_but_not_plain_resumes(source, tmp_path):
    [worn] = wear(source)
    assert (worn.source, worn.cases, len(worn.run_ids), worn.reads, worn.rollbacks) == (
        "sums.jsonl",
        40,
        3,
        22,
        1,
    )
    with Script(tmp_path) as log:
        log.start("run")
        for step in (0, 4, 8):
            log.read("run", step, answers(20))
        log.resume("run", 8)
    assert [(each.reads, each.rollbacks) for each in wear(log.source)] == [(3, 0)]


def test_rollouts_and_events_stop_at_the_time_asked_for(source):
    moment = timeline(source, "grpo-1").moments[2]
    rollouts = partial(latest_rollouts, source, "grpo-1", uploads=64, search="", limit=200)
    events = partial(latest_events, source, search="", limit=200)
    assert [row["step"] for row in rollouts(moment.seq, limit=3)] == [8, 8, 7]
    assert [row["step"] for row in rollouts(10**6, search="BOLD")] == [24, 24]
    assert events("grpo-1", moment.seq)[0]["seq"] == moment.seq
    assert [row["run_id"] for row in events(None, 10**6, search="leak found")] == ["grpo-1"]
    assert events("grpo-2", 10**6, search="leak found") == []


def test_chat_prompts_are_read_as_turns_and_nothing_else_is():
    chat = '[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]'
    assert (turns(chat), question(chat)) == ([("system", "Be brief."), ("user", "2 + 2?")], "2 + 2?")
    for other in ("", "[{ plain", '[{"a": 1}]'):
        assert (turns(other), question(other)) == ([("", other)], other)


def test_a_transcript_keeps_its_reasoning_tool_calls_and_errors():
    call = {"function": {"name": "add", "arguments": {"a": 2}}}
    transcript = [
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Use the tool."},
        {"role": "tool", "content": "", "error": "b is missing"},
    ]
    assert turns(json.dumps(transcript)) == [
        ("assistant", '[reasoning] Use the tool.\n[calls add] {"a": 2}'),
        ("tool", "[error] b is missing"),
    ]
