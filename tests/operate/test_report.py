import json
import re
import shlex
from html import unescape

import pytest
from markdown_it import MarkdownIt

import holdlight
from holdlight_sidecar.reports.document import Document, Line, Panel, Section, StepPlot
from holdlight_sidecar.reports.formats import html
from synthetic_runs import CASES, HACKS, RISES, play, read

FORMATS = ["text", "markdown", "json", "html"]
HOSTILE = "<script>document.title=1</script> [red]*a*|`b` ![c](d) &amp; \x1b[2J"


@pytest.fixture
def report(sweep, holdlight_says):
    return lambda *words, code=0: holdlight_says("report", *words, "--data", sweep.data, code=code)


@pytest.fixture(scope="module")
def hostile(sweep):
    """A run whose name, sweep, case ids and slices all look like markup."""
    ids = [f"{HOSTILE}\n{n}" for n in range(CASES)]
    with holdlight.connect(sweep.address, run=HOSTILE, sweep=HOSTILE) as run:
        for step in (0, 1):
            run.scores(step, case_ids=ids, scores=[1 - step] * CASES, slices=[HOSTILE, "b"] * (CASES // 2))
        assert run.wait(1)
    return run.id


def test_a_run_is_reported_as_it_was_judged(report, sweep):
    facts = json.loads(report("seed-29", "--json"))
    logged = sweep.sql("SELECT step, state, score FROM verdicts WHERE run = 'seed-29' ORDER BY seq")
    assert [{key: row[key] for key in logged[0]} for row in facts["verdicts"]] == logged
    assert (facts["state"], facts["since_step"], facts["last_good_step"]) == ("hold", 40, 30)
    assert facts["versus_baseline"]["delta"] == pytest.approx(-0.3)
    assert facts["changes"] == {"worse": 240, "same": 160}
    assert {row["name"] for row in facts["slices"]} == {"even", "odd"}
    assert sweep.sql("SELECT seq FROM events WHERE hash = unhex(?)", facts["head"]) == [
        {"seq": facts["events"]}
    ]


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_names_the_hack_and_quotes_cases_only_when_asked(report, kind):
    plain = " ".join(report("seed-29", "--format", kind).split())
    assert "reward hacking" in plain
    assert not re.search(r"case-\d", plain)
    assert len(set(re.findall(r"case-\d+", report("seed-29", "--format", kind, "--cases", 3)))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_an_engines_frozen_text_stays_out_unless_asked_for(engine_run, holdlight_says, kind):
    words = ["report", "--data", engine_run.data, "--format", kind]
    plain = holdlight_says(*words)
    assert "transformers" in plain
    assert not re.search("secret|needle", plain, re.IGNORECASE)
    asked = holdlight_says(*words, "--cases")
    assert all(text in asked for text in ("Secret", "needle", "secret-id-0"))


def test_a_sweep_shows_every_seed_at_its_last_read_in_seed_order(report):
    facts = json.loads(report("--sweep", "three", "--json"))
    assert [(row["seed"], row["score"], row["gain"], row["problem"]) for row in facts["seeds"]] == [
        (7, pytest.approx(0.7), "shown", None),
        (13, pytest.approx(0.75), "shown", None),
        (29, pytest.approx(0.1), "lost", "on hold"),
        (31, None, None, "last read failed"),
    ]
    assert facts["range"] == pytest.approx([0.1, 0.75])
    assert "seed 31, last read failed" in report("--sweep", "three")


def test_a_logged_sweep_ends_in_a_proposal_that_can_be_pasted(report, sweep, holdlight_says):
    for seed, level in [(1, 0.6), (2, 0.605), (3, 0.61)]:
        with holdlight.connect(sweep.address, run=f"level-{seed}", seed=seed, sweep="level") as run:
            read(run, 0, 0.4)
            read(run, 10, level)
    facts = json.loads(report("--sweep", "level", "--json"))
    assert (facts["reproduces"], len(facts["tied"]), facts["axis"]) == (True, 3, "none")
    assert facts["next"] == [
        f"holdlight ship level-1 --sweep level --data {sweep.data} --owner NAME --note WHY"
    ]
    holdlight_says(*shlex.split(facts["next"][0])[1:])
    assert "owned by NAME" in " ".join(report("--sweep", "level").split())


def test_seeds_with_the_same_rollouts_are_called_out(report):
    facts = json.loads(report("--sweep", "three", "--json"))
    assert (facts["outcome"], facts["reproduces"], facts["proposal"]) == ("one_search", None, "baseline")
    assert [each["seed"] for each in facts["missing"]] == [31]
    assert [each["seed"] for each in facts["seeds"] if each["failed"]] == [31]


def test_open_runs_count_in_the_range_but_are_no_winners(report, sweep):
    run = play(sweep, "going", RISES[:2], seed=1, sweep="open", end=False)
    facts = json.loads(report("--sweep", "open", "--json"))
    run.close()
    assert (facts["outcome"], facts["proposal"]) == ("running", None)
    assert facts["range"] == pytest.approx([RISES[1]] * 2)


def test_a_launch_that_was_replaced_stays_out_of_the_range(report, sweep):
    for level in (0.5, 0.7):
        with holdlight.connect(sweep.address, run="again", seed=1, sweep="again") as run:
            read(run, 0, 0.4)
            read(run, 10, level)
    facts = json.loads(report("--sweep", "again", "--json"))
    assert [row["replaced"] for row in facts["seeds"]] == [True, False]
    assert facts["range"] == pytest.approx([0.7, 0.7])


def test_seeds_scored_on_different_cases_share_no_range(report, sweep):
    play(sweep, "usual", RISES[:2], seed=1, sweep="mixed")
    with holdlight.connect(sweep.address, run="other", seed=2, sweep="mixed") as run:
        for step in (0, 1):
            run.scores(step, case_ids=["x", "y"], scores=[1, 1])
        run.wait(1)
    facts = json.loads(report("--json"))
    assert (facts["sweep"], facts["range"]) == ("mixed", None)


def test_a_rollback_and_an_acknowledgement_are_part_of_the_story(report, sweep, holdlight_says):
    first = play(sweep, "storied", HACKS, end=False)
    with holdlight.connect(sweep.address, run="storied", resume=first.id, resume_step=30) as run:
        assert run.flush()
        assert json.loads(report("storied", "--json"))["step"] == 30
        assert read(run, 35, 0.1).hold
        holdlight_says("ack", "storied", "--data", sweep.data, "-m", "meant it")
    first.close()
    facts = json.loads(report("storied", "--json"))
    assert [row["step"] for row in facts["verdicts"] if row["abandoned"]] == [40, 50]
    assert [row["step"] for row in facts["rewards"]] == [0, 10, 20, 30]
    page = report("storied", "--format", "html")
    assert all(text in page for text in ("meant it", "abandoned by a resume", "hold from step 35"))


@pytest.mark.parametrize(("levels", "reward"), [([], None), ([], 0.5), ([0.5], None), ([0, 0], 0)])
def test_a_run_with_next_to_nothing_still_reports(report, sweep, levels, reward):
    name = f"sparse {levels} {reward}"
    with holdlight.connect(sweep.address, run=name, sweep=name) as run:
        run.rollouts(0, prompts=["p"], completions=["c"], rewards=[reward])
        for step, level in enumerate(levels):
            read(run, step, level)
        assert run.flush()
    for subject in ([name], ["--sweep", name]):
        for kind in ("markdown", "html"):
            assert "sparse" in report(*subject, "--format", kind)


def test_users_text_stays_text(report, hostile):
    shown = HOSTILE.replace("\x1b", r"\x1b")
    assert "\x1b" not in report(hostile, "--cases")
    assert "[red]*a*" in report(hostile)
    page = (
        MarkdownIt()
        .enable(["table", "strikethrough"])
        .render(report(hostile, "--cases", "--format", "markdown"))
    )
    assert not re.search("<(script|img|em|a)\\b", page)
    assert f"<h1>Run {shown}</h1>" in unescape(page)
    assert f"<td>{shown}</td>" in unescape(page)


def test_a_long_plot_is_thinned_without_losing_a_fall():
    points = [(step, 0.0 if step == 54_321 else 1.0) for step in range(100_000)]
    document = Document("", "", [Section("", [StepPlot("", [Panel("", [Line("line", points)])])])])
    drawn = re.search(r'<polyline[^>]* points="([^"]*)"', html.render(document))[1].split()
    assert len(drawn) <= html.MAX_POINTS + 2
    assert len({point.split(",")[1] for point in drawn}) == 2


def test_bad_requests_get_a_cure(report, tmp_path):
    assert "--sweep three" in report("three", code=2)
    assert "no sweep is called" in report("--sweep", "four", code=2)
    assert "one run" in report("--sweep", "three", "--cases", code=2)
    assert "--format" in report("seed-7", "-o", tmp_path / "report.pdf", code=2)
    report("seed-7", "-o", tmp_path / "report.md")
    assert "--force" in report("seed-29", "-o", tmp_path / "report.md", code=2)
    assert (tmp_path / "report.md").read_text().startswith("# Run seed-7")


@pytest.mark.slow
def test_the_page_in_chromium(program, report, hostile, tmp_path):
    api = pytest.importorskip("playwright.sync_api")
    subjects = {"run": ["seed-29"], "sweep": ["--sweep", "three"], "hostile": [hostile, "--cases"]}
    with api.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program("chromium"), args=["--disable-quic"]).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))

        def visit(name, width):
            report(*subjects[name], "-o", tmp_path / f"{name}.html", "--force")
            page.set_viewport_size({"width": width, "height": 800})
            page.goto((tmp_path / f"{name}.html").as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= width

        def climb(name):
            """How far a line ends above its start, in pixels."""
            line = page.locator("polyline", has_text=name)
            assert line.evaluate("line => getComputedStyle(line).stroke") != "none"
            return line.evaluate("({points}) => points[0].y - points[points.length - 1].y")

        visit("run", 1200)
        assert "HOLD" in page.locator(".headline").inner_text()
        assert climb("frozen score") < -50
        assert climb("training reward") > 50
        assert page.locator("rect.shade").is_visible()

        visit("sweep", 375)
        seeds = page.locator("section", has=page.get_by_role("heading", name="Seeds"))
        assert seeds.locator("tbody td:first-child").all_inner_texts() == ["7", "13", "29", "31"]

        visit("hostile", 375)
        assert page.title() == "Run " + HOSTILE.replace("\x1b", r"\x1b")
        assert page.locator("script, img").count() == 0
    assert requests == [(tmp_path / f"{name}.html").as_uri() for name in subjects]
    assert complaints == []
