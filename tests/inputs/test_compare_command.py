import json

import pytest

import holdlight
from holdlight_sidecar.cli.main import main
from holdlight_sidecar.scores.files import ScoreFile
from holdlight_sidecar.scores.harness_logs import HarnessOptions, zipfile


@pytest.fixture
def compare(capsys, tmp_path, monkeypatch):
    """The command's JSON, or its message if it refuses."""
    monkeypatch.chdir(tmp_path)

    def compare(*words):
        code = main(["compare", "--json", *map(str, words)])
        out, err = capsys.readouterr()
        return json.loads(out) if code == 0 else err

    return compare


@pytest.fixture
def samples(shared_data):
    return sorted((shared_data / "harness").glob("samples_gsm8k_*.jsonl"))


def rewritten(source, target, change):
    rows = [changed for line in source.read_text().splitlines() for changed in change(json.loads(line))]
    target.write_text("\n".join(map(json.dumps, rows)))
    return target


def test_cases_are_paired_by_id_and_the_rest_reported(compare, tmp_path, capsys):
    (tmp_path / "a@1.csv").write_text("case_id,score\nx,1\ny,0\nz,1\nonly,1\nfault,\n")
    (tmp_path / "b.csv").write_text("case_id,score,cluster\nfault,1,q\nz,0,p\ny,0,q\nx,1,p\n")
    result = compare("a@1.csv", "b.csv")
    assert (result["n"], result["better"], result["worse"], result["clusters"]) == (3, 1, 0, 2)
    assert (result["a"]["unmatched"], result["a"]["unscorable"], result["resolved"]) == (["only"], 1, False)
    main(["compare", "a@1.csv", "b.csv"])
    shown = capsys.readouterr().out
    assert "No measured difference" in shown
    assert "left out: only" in shown


def test_runs_and_steps_of_a_table(compare, shared_data):
    table = shared_data / "scores/llmdrift_prime.csv"
    fall = compare(f"{table}:gpt-4", f"{table}:gpt-4@314")
    assert (fall["n"], fall["delta"], fall["resolved"]) == (1000, pytest.approx(-0.329), True)
    assert "from gpt-3.5-turbo, gpt-4" in compare(table, table)
    assert "no step 5" in compare(f"{table}:gpt-4@5", table)
    assert "no case id in common" in compare(
        f"{table}:gpt-4", shared_data / "scores/illusion_grpo_greedy.csv"
    )
    assert "no such file" in compare("absent.csv", table)


def test_harness_samples(compare, samples):
    result = compare(samples[1], samples[0])
    assert (result["n"], result["delta"], result["resolved"]) == (3, pytest.approx(1 / 3), False)


def test_two_filters_are_never_averaged(compare, samples, tmp_path):
    both = rewritten(
        samples[1], tmp_path / "s.jsonl", lambda row: [row, row | {"filter": "flex", "exact_match": 0}]
    )
    assert "strict-match or flex with --filter" in compare(both, samples[0])
    assert compare(both, samples[0], "--filter", "strict-match")["delta"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"doc_hash": "other"}, "question"),
        ({"prompt_hash": "other"}, "prompt"),
        ({"filter": "flex"}, "filter"),
        ({"arguments": {"gen_args_0": {"arg_1": {"temperature": 1.0}}}}, "sampling settings"),
    ],
)
def test_different_protocols_are_refused(compare, samples, tmp_path, change, part):
    other = rewritten(samples[1], tmp_path / "s.jsonl", lambda row: [row | change])
    assert f"differ in the {part}" in compare(other, samples[0])
    assert isinstance(compare(other, samples[0], "--different-prompts"), dict) == (part == "prompt")


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD])
def test_inspect_logs_plain_and_zipped(compare, shared_data, tmp_path, compression):
    sonnet, qwen = (shared_data / f"harness/data_arc_{model}.json" for model in ("sonnet", "qwen"))
    log = json.loads(sonnet.read_text())
    with zipfile.ZipFile(tmp_path / "log.eval", "w", compression) as archive:
        for sample in log.pop("samples"):
            archive.writestr(f"samples/{sample['id']}_epoch_1.json", json.dumps(sample))
        archive.writestr("header.json", json.dumps(log))
    for a in (sonnet, "log.eval"):
        result = compare(a, qwen)
        assert (result["n"], result["delta"], result["a"]["unmatched"]) == (
            3,
            pytest.approx(2 / 3),
            ["4", "5"],
        )


def test_inspect_logs_that_cannot_be_compared(compare, shared_data, samples):
    harness = shared_data / "harness"
    qwen = harness / "data_arc_qwen.json"
    assert "no samples (its status is cancelled)" in compare(*harness.glob("*no-samples.json"), qwen)
    assert "nothing was scored" in compare(*harness.glob("*.eval"), qwen)
    assert "differ in the source" in compare(samples[0], qwen)


def test_each_set_is_compared_on_its_own(compare, tmp_path):
    rows = [
        f"{step},{name},{case},{int(name == 'math' or not step)}"
        for step in (0, 5)
        for name in ("math", "code")
        for case in range(20)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["step,set,case_id,score", *rows]))
    (tmp_path / "one.csv").write_text("case_id,score\n" + "".join(f"{case}.0,1\n" for case in range(20)))
    both = compare("t.csv", "t.csv@0")
    assert (both["set"], both["delta"], both["sets"]["code"]["delta"]) == ("math", 0, -1)
    assert compare("t.csv", "one.csv", "--set", "code")["delta"] == -1
    assert "choose math or code with --set" in compare("t.csv", "one.csv")
    assert "no read of set 'law'" in compare("t.csv", "t.csv@0", "--set", "law")


@pytest.mark.parametrize("chunked", [False, True])
def test_inspect_episodes_with_their_transcripts(tmp_path, chunked):
    messages = [
        {"id": "m0", "role": "user", "content": "attachment://0", "source": "input"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "c", "function": "add", "arguments": {"a": 2}}],
        },
        {"role": "tool", "content": "4", "function": "add"},
        {
            "role": "assistant",
            "content": [{"type": "reasoning", "reasoning": "hm"}, {"type": "text", "text": "4"}],
        },
    ]
    usage = {"m": {"input_tokens": 10, "output_tokens": 14}, "judge": {"input_tokens": 1, "output_tokens": 1}}
    sample = {"id": "a/1", "input": "2 + 2?", "scores": {"match": {"value": "I"}}, "model_usage": usage}
    with zipfile.ZipFile(tmp_path / "log.eval", "w") as archive:
        archive.writestr("header.json", json.dumps({"eval": {"model": "m"}}))
        for epoch, outcome in enumerate([{}, {"error": {"message": "OSError('2 + 2')"}}], 1):
            entries = {".json": sample | outcome | {"messages": messages, "attachments": {"0": "2 + 2?"}}}
            if chunked:
                entries = {
                    "/sample.json": sample | outcome | {"message_refs": [[0, 1], [2, 5]]},
                    "/messages/2.json": messages[1:],
                    "/messages/0.json": [messages[0], {"role": "user", "content": "to the judge"}],
                    "/attachments/0.json": ["2 + 2?"],
                    "/events/0.json": [{"event": "model"}],
                    "/skeleton.json": {},
                }
            for name, content in entries.items():
                archive.writestr(f"samples/a/1_epoch_{epoch}{name}", json.dumps(content))
    done, failed = ScoreFile(tmp_path / "log.eval", HarnessOptions(texts=True)).read()[""].samples.to_pylist()
    assert (done["case_id"], done["score"], done["prompt_tokens"], done["tokens"]) == ("a/1", 0, 10, 14)
    assert json.loads(done["prompt"]) == [{"role": "user", "content": "2 + 2?"}]
    call, result, reply = json.loads(done["completion"])
    assert (call["tool_calls"][0]["function"]["name"], result["content"]) == ("add", "4")
    assert reply == {"role": "assistant", "content": "4", "reasoning": "hm"}
    assert (failed["sample"], failed["score"], failed["fault"]) == (
        1,
        None,
        "the episode failed with OSError",
    )


def test_lm_eval_samples_with_their_texts(samples):
    first = ScoreFile(samples[0], HarnessOptions(texts=True)).read()[""].samples.to_pylist()[0]
    assert "Two trains leave San Rafael" in first["prompt"]
    assert first["completion"].endswith("#### 230")


@pytest.mark.slow
def test_reads_in_a_log_live_and_finished(compare, sidecar, tmp_path):
    server = sidecar()
    ids = [f"case-{n}" for n in range(100)]
    run = holdlight.connect(server.address, run="agent")
    run.scores(0, case_ids=ids, scores=[1] * 80 + [0] * 20)
    run.scores(5, case_ids=ids[::-1], scores=[None] + [0] * 59 + [1] * 40)
    run.wait(5, timeout=60)
    run.close()
    live = compare("agent", "agent@0", "--connect", server.address)
    assert (live["n"], live["worse"], live["better"], live["resolved"]) == (99, 40, 0, True)
    assert (live["a"]["name"], live["a"]["unscorable"]) == ("agent@5", 1)
    server.stop()
    assert compare("agent@5", "agent@0", "--data", server.data) == live
    assert "no read at that step" in compare("agent@7", "agent@0", "--data", server.data)


@pytest.mark.slow
def test_each_set_of_a_logged_run(compare, sidecar):
    server = sidecar()
    ids = [str(n) for n in range(20)]
    run = holdlight.connect(server.address, run="agent")
    for step, code in ((0, 1), (9, 0), (5, 1)):
        run.scores(step, case_ids=ids, scores=[1] * 20, set="math")
        run.scores(step, case_ids=ids, scores=[code] * 20, set="code")
    run.flush()
    run.close()
    server.stop()
    sets = compare("agent", "agent@0", "--data", server.data)["sets"]
    assert [(name, each["a"]["name"], each["delta"]) for name, each in sets.items()] == [
        ("math", "agent@9", 0),
        ("code", "agent@9", -1),
    ]
    assert compare("agent@5", "agent@9", "--set", "code", "--data", server.data)["delta"] == 1
