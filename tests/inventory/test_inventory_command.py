import json
import shlex
import signal
from pathlib import Path

import pytest

import holdlight
from holdlight_sidecar.cli.main import main
from holdlight_sidecar.launch.sidecar import ServeSettings
from holdlight_sidecar.source import open_source
from holdlight_sidecar.sweeps.inventory.shared_rules import take_inventory
from scripted_endpoint import refusal, scripted_endpoint
from sidecar_process import Sidecar, eventually

START = "Answer the question."
WINNERS = {
    "a.txt": f"{START}\n- Give **units** and quote the order number.\n- Thank the customer.",
    "b.txt": f"{START} Give units. Never admit doubt.",
    "c.txt": f"{START} Quote the order number. Never cite sources.",
}


@pytest.fixture
def say(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in {**WINNERS, "start.txt": START}.items():
        Path(name).write_text(text)

    def run(*words, code=0):
        capsys.readouterr()
        assert main(list(map(str, words))) == code
        output = capsys.readouterr()
        return output.err if code else json.loads(output.out) if "--json" in words else output.out

    return run


def splitting(request):
    """A capable model, but for one sentence that it skips and three rules that it gets wrong."""
    lines = [line for line in request.text.splitlines()[1:] if "Thank" not in line]
    rules = [(part, part) for line in lines for part in line.split(" and ")]
    if "cite" in request.text:
        rules += [
            ("Be brief.", "Keep it brief"),
            ("Cite sources.", "cite sources"),
            ("Swear.", "order number"),
        ]
    return "<think>RULE: none</think>" + "\n".join(f'RULE: {rule}\nQUOTE: "{quote}"' for rule, quote in rules)


def test_a_model_splits_rules_and_the_report_gets_the_same(say):
    with scripted_endpoint(splitting) as server:
        words = ["inventory", *WINNERS, "--baseline", "start.txt", "--json"]
        found = say(*words, "--model", "m", "--endpoint", server.url)
        asked = len(server.requests)
        assert say(*words, "--model", "m", "--endpoint", server.url) == say(*words) == found
        assert len(server.requests) == asked
    convergent = [rule["support"] for rule in found["rules"] if rule["convergent"]]
    assert [support["a.txt"][0]["text"] for support in convergent] == [
        "Give **units",
        "quote the order number",
    ]
    rules = [rule["rule"] for rule in found["rules"]]
    assert "Thank the customer." in rules
    assert not {"Be brief.", "Cite sources.", "Swear."} & set(rules)
    assert found["inventory"]["dropped"] == 3
    assert [rule.text for rule in take_inventory(WINNERS, START).rules] == rules

    assert "sentences and list items" in say(*words, "--sentences")["inventory"]["method"]
    assert take_inventory(WINNERS, START).dropped == 0


@pytest.mark.parametrize(("reply", "dropped"), [("Certainly!", 0), ("RULE: Be nice.\nQUOTE: Be nice", 4)])
def test_an_incapable_model_is_given_up_early_and_loses_no_rule(say, reply, dropped):
    Path("long.txt").write_text(" ".join(f"Follow policy {n} of the handbook." for n in range(200)))
    with scripted_endpoint(lambda request: reply) as server:
        found = say("inventory", "long.txt", "b.txt", "--model", "m", "--endpoint", server.url, "--json")
    assert 1 < sum("Passage" in request.text for request in server.requests) <= 4
    assert found["inventory"]["method"].startswith("m is not capable: 0 of its")
    assert bool(found["inventory"]["dropped"]) == bool(dropped)
    assert found["rules"] == say("inventory", "long.txt", "b.txt", "--json")["rules"]


def test_a_draft_is_never_written_over(say):
    Path("c.txt").write_text("Give the units.")
    words = ["inventory", "b.txt", "c.txt", "--baseline", "start.txt", "--draft", "fourth.txt"]
    said = " ".join(say(*words).split())
    assert Path("fourth.txt").read_text() == f"{START}\n\n- Give units.\n"
    for expected in ("holdlight enter fourth.txt --sweep", "does not count as evidence", "is no cure"):
        assert expected in said
    say(*words)
    Path("fourth.txt").write_text("Mine.")
    assert "may hold your edits" in say(*words, code=2)
    assert Path("fourth.txt").read_text() == "Mine."


def test_no_draft_is_written_without_a_shared_rule(say):
    found = say("inventory", "b.txt", "c.txt", "--baseline", "start.txt", "--draft", "fourth.txt", "--json")
    assert (found["draft"], Path("fourth.txt").exists()) == (None, False)


def test_a_table_gives_each_task_its_own_inventory(say):
    rows = [
        {"task": task, "seed": seed, "note": f"try {task} {seed}", "prompt": f"{rule} Follow policy {seed}."}
        for task, rule in [("sums", "Give units."), ("orders", "Apologise.")]
        for seed in (1, 2)
    ]
    rows.append({"task": "orders", "run": "baseline", "prompt": "Be kind."})
    Path("all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    groups = say("inventory", "all.jsonl", "--json")["groups"]
    assert [(each["rules"][0]["rule"], each["rules"][0]["in_baseline"]) for each in groups] == [
        ("Give units.", None),
        ("Apologise.", False),
    ]
    assert "add --only" in say("inventory", "--prompts", "all.jsonl", "--draft", "d.txt", code=2)
    say("inventory", "--prompts", "all.jsonl", "--draft", "d.txt", "--only", "orders")
    assert Path("d.txt").read_text() == "Be kind.\n\n- Apologise.\n"


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (["start,0,Be kind.", "x,1,Be kind. Swear."], ["--baseline", "start"]),
        (["x,0,Be kind.", "x,1,Be kind. Swear."], []),
    ],
)
def test_a_table_can_hold_the_baseline(say, rows, flags):
    Path("all.csv").write_text("\n".join(["run,step,prompt", *rows, "y,1,Swear. Be kind."]))
    say("inventory", "all.csv", "--draft", "d.txt", *flags)
    assert Path("d.txt").read_text() == "Be kind.\n\n- Swear.\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["none.txt"], "none.txt: No such file"),
        (["a.txt", "--sweep", "s"], "one of them"),
        (["a.txt", "b.jsonl"], "give one table"),
        (["--baseline", "start.txt"], "has its own"),
        (["a.txt", "--gpu", "0"], "--gpu needs --model"),
        (["a.txt", "--sentences", "--model", "m"], "leave out --model"),
    ],
)
def test_mistakes_are_explained(say, words, message):
    assert message in say("inventory", *words, code=2)


@pytest.mark.slow
def test_real_gepa_winners(say, shared_data, embeddings):
    hover, hotpot = say("inventory", shared_data / "prompts" / "gepa_prompts.jsonl", "--json")["groups"]
    assert (hover["inventory"]["winners"], hover["rules"][0]["winners"], hover["flags"]) == (5, 5, [])
    assert (hotpot["inventory"]["winners"], hotpot["inventory"]["convergent"]) == (1, 0)


@pytest.mark.slow
def test_a_logged_sweep_goes_from_inventory_to_an_entered_draft(say, tmp_path):
    cases = [{"prompt": f"Case {n}?", "answer": "yes"} for n in range(8)]
    Path("frozen.jsonl").write_text("\n".join(map(json.dumps, cases)))
    with scripted_endpoint(
        lambda request: splitting(request) if "Passage" in request.text else "yes"
    ) as server:
        flags = ["--endpoint", server.url, "--model", "m", "--frozen", tmp_path / "frozen.jsonl"]
        sidecar = Sidecar(tmp_path, *flags, "--grader", "exact", "--grader-workers", 1).start()
        try:
            for seed, prompt in enumerate(WINNERS.values(), 1):
                with holdlight.connect(
                    sidecar.address, run="gepa", seed=seed, sweep="s", prompt=START
                ) as run:
                    for step in (1, 2, 3):
                        run.round(step, sampled=[f"{seed} {step}"], proposed=[prompt])
                    run.checkpoint(3, prompt=prompt)
            with open_source(sidecar.data) as source:
                eventually(lambda: source.status().sweeps[0].settled)
            started_with = {"model": "m", "endpoint": server.url, "frozen": "frozen.jsonl"}
            ServeSettings(sidecar.data.resolve(), started_with, {}, ".").remember()
            said = say("inventory", "--data", sidecar.data, "--draft", "fourth.txt")
            found, report = (say(name, "--data", sidecar.data, "--json") for name in ("inventory", "report"))
            assert found["inventory"]["method"].startswith("m broke")
            assert (found["inventory"]["convergent"], found["inventory"]["agreement_is_evidence"]) == (
                2,
                True,
            )
            assert all(found[key] == report[key] for key in ("inventory", "rules", "flags"))

            commands = [shlex.split(line) for line in said.splitlines() if "holdlight enter" in line]
            assert [words[2] for words in commands] == ["--without-flagged", "fourth.txt"]
            for words in commands:
                say(*words[1:])
            assert say("inventory", "--data", sidecar.data, "--json")["rules"] == found["rules"]

            server.answer = lambda request: refusal(404)
            Path("holdlight.toml").write_text(f'model = "gone"\nendpoint = "{server.url}"')
            method = say("inventory", "--data", sidecar.data, "--json")["inventory"]["method"]
            assert method.startswith("The sweep's model could not be used")
        finally:
            sidecar.stop(signal.SIGKILL)
