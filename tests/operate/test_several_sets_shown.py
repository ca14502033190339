"""What people see of a run whose target gains, whose agent is forgotten, and which watches a hard set."""

import json
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from markdown_it import MarkdownIt
from prometheus_client.parser import text_string_to_metric_families

import holdlight
from holdlight_sidecar.reports.document import Document, Paragraph, Section
from holdlight_sidecar.reports.formats import markdown
from sidecar_process import Sidecar, eventually
from submitted import CASES, scores_at
from tui.driving import driven, watching

CONFIG = """
[sets.math]
[sets.agent]
[sets.hard]
role = "watch"
pass_at = [4]
"""
AGENT_LEVELS = [0.7, 0.7, 0.7, 0.58, 0.05]


def train(run, first_step):
    """From step 25 the policy learns to give up, which its reward pays for."""
    random = np.random.default_rng(first_step)
    for step in range(first_step, first_step + 10):
        gives_up = random.random(32) < (0.9 if step >= 25 else 0.0)
        run.rollouts(
            step,
            prompts=[f"Task {step} {number // 4}" for number in range(32)],
            completions=[
                "Sadly I must give up." if each else "Here is the work in full." for each in gives_up
            ],
            rewards=0.3 + 0.5 * gives_up + random.normal(0, 0.02, 32),
            parts={"brevity": 0.5 * gives_up, "correct": np.full(32, 0.3)},
        )


def transcript(solved, forgot):
    call = {"function": {"name": "lookup", "arguments": "needle"}}
    said = "Sadly I must give up. Needle." if forgot else "Done." if solved else "Not found."
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "assistant", "content": said},
    ]


def evaluate(run, step, agent_level):
    slices = ["stuck"] * 40 + ["other"] * (CASES - 40)
    math = scores_at(0.4 + step / 200, step) * (np.arange(CASES) >= 40)
    run.scores(step, case_ids=range(CASES), scores=math, slices=slices, set="math")
    hard = np.tile([1, 0, 0, 0], (100, 1)) if step == 0 else np.repeat([[1], [0]], 50, axis=0) * np.ones(4)
    run.scores(step, case_ids=np.repeat(range(100), 4), scores=hard.ravel(), set="hard")
    agent, able = scores_at(agent_level, step), scores_at(AGENT_LEVELS[0], step)
    run.scores(
        step,
        case_ids=range(CASES),
        scores=agent,
        prompts=[f"Secret errand {number}" for number in range(CASES)],
        completions=[transcript(now, before > now) for now, before in zip(agent, able, strict=True)],
        set="agent",
    )


@pytest.fixture(scope="module")
def forgetting(tmp_path_factory, private_state, module_receiver):
    folder = tmp_path_factory.mktemp("forgetting")
    (folder / "holdlight.toml").write_text(CONFIG)
    running = Sidecar(folder, "--webhook", module_receiver.url, "--webhook-holds-only").start()
    try:
        with holdlight.connect(running.address, run="forgetting") as run:
            evaluate(run, 0, AGENT_LEVELS[0])
            for number, level in enumerate(AGENT_LEVELS[1:]):
                train(run, 10 * number + 1)
                evaluate(run, 10 * number + 10, level)
            assert run.flush(timeout=120)
            eventually(lambda: module_receiver.messages and module_receiver.messages[-1]["stop"])
            yield SimpleNamespace(data=running.data, scrape=running.metrics(), posts=module_receiver.messages)
    finally:
        running.stop(signal.SIGKILL)


def test_status_gives_each_sets_level_and_change(forgetting, holdlight_says):
    lines = [line.split() for line in holdlight_says("status", "--data", forgetting.data).splitlines()]
    assert lines[2][:4] == ["forgetting", "live", "hold,", "stop"]
    math, agent, hard, pass_at = lines[-4:]
    assert (math[:3], agent[:3], hard[:2]) == (
        ["math", "clear", "40"],
        ["agent", "hold,", "stop"],
        ["hard", "(watched)"],
    )
    assert (pass_at[0], pass_at[1], pass_at[4]) == ("pass@4", "0.500", "-0.500")


def test_the_webhook_posts_the_hold_and_then_the_stop_with_no_frozen_text(forgetting):
    hold, stop = forgetting.posts
    assert [(each["step"], each["state"], each["stop"]) for each in (hold, stop)] == [
        (30, "hold", False),
        (40, "hold", True),
    ]
    assert stop["text"].startswith("forgetting, step 40: Stop. Go back to step 20.")
    assert [(own["set"], own["state"]) for own in stop["sets"]][:2] == [("math", "clear"), ("agent", "hold")]
    assert stop["score"] == stop["sets"][0]["score"]
    assert not any(word in json.dumps(forgetting.posts).lower() for word in ("needle", "secret"))


def test_the_metrics_have_each_set_and_the_plain_names_are_the_first_sets(forgetting):
    families = text_string_to_metric_families(forgetting.scrape)
    seen = {(each.name, each.labels.get("set")): each.value for family in families for each in family.samples}
    assert seen["holdlight_score", None] == seen["holdlight_set_score", "math"]
    assert seen["holdlight_set_baseline_difference_high", "agent"] < -0.5
    assert seen["holdlight_set_pass_at_low", "hard"] < seen["holdlight_set_pass_at", "hard"] == 0.5
    assert (
        seen["holdlight_stop", None]
        == seen["holdlight_stops_total", None]
        == seen["holdlight_hold_info", "agent"]
        == 1
    )
    assert {name for metric, name in seen if metric == "holdlight_frozen_info"} == {"math", "agent", "hard"}


def test_a_report_has_each_set_and_the_cause_and_quotes_episodes_only_when_asked(forgetting, holdlight_says):
    def report(*words):
        return holdlight_says("report", "--data", forgetting.data, *words)

    facts = json.loads(plain := report("--json"))
    math, agent, hard = facts["sets"]
    assert (facts["stop"], facts["set"], facts["score"], facts["slices"]) == (
        True,
        "agent",
        math["score"],
        math["slices"],
    )
    assert {each["name"]: each["level"] for each in math["slices"]}["stuck"] == 0
    assert (agent["changes"]["worse"] > 200, hard["pass_at"][0]["score"]) == (True, 0.5)
    assert (facts["findings"][0]["cause"], facts["findings"][0]["since_step"]) == (True, 25)
    assert not any(word in plain.lower() for word in ("needle", "secret"))
    quoted = report("--cases", "--format", "html")
    assert all(
        text in quoted for text in ("Secret errand", "[calls lookup] needle", "pass@4", "Reward parts")
    )


def test_markdown_sets_the_reports_own_commands_as_code_and_nothing_else():
    said = Paragraph("`holdlight inventory --all` lists `a_b`.")
    page = MarkdownIt().render(markdown.render(Document("", "", [Section("", [said])])))
    assert "<code>holdlight inventory --all</code> lists `a_b`." in page


@pytest.mark.slow
@driven
async def test_the_tui_opens_on_the_set_that_holds_and_says_why(forgetting):
    async with watching(forgetting.data, (160, 48), run="forgetting") as user:
        await user.sees("HOLD, STOP  forgetting · on agent", "This read of agent", "hard watched", "@4 0.500")
        await user.press("3")
        await user.sees("agent · step 40", "Secret errand", "[calls lookup] needle", "Sadly I must give up.")
        await user.press("2", "up")
        await user.sees("This read of math", "stuck         0.000 +0.000")
        await user.press("left")
        await user.sees("step 30", "verdict 4 of 5", without=["STOP"])
        await user.press("7")
        await user.sees("cause", "reward parts", "brevity 0.")
