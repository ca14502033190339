"""A sidecar with a real engine and several frozen sets.

`kept` has the starting model's own answers and `learnt` those of the model `other`, so a run that moves from
one to the other gains on one set as it forgets the other.
"""

import shutil

import pytest

import holdlight
from models import ENGINES, SMALL_CACHE, greedy, write_frozen
from sidecar_process import eventually

pytestmark = pytest.mark.slow

GRADERS = """
def same(completion, answer):
    return float(completion.encode().hex() == answer[1:])

def lenient(completion, answer):
    return 1.0
"""
CONFIG = """
model = "{models}/start"
dtype = "float32"
grader = "graders.py:same"
grader_workers = 1

[sets.learnt]
frozen = "learnt.jsonl"
max_tokens = 3

[sets.kept]
frozen = "kept.jsonl"
max_tokens = 5
"""
WATCHED = """
[sets.sampled]
frozen = "kept.jsonl"
max_tokens = 2
temperature = 1
samples = 2
pass_at = [2]
role = "watch"
every = 2
"""


@pytest.fixture
def folder(models, tmp_path):
    (folder := tmp_path / "sidecar-0").mkdir()
    for name, model, tokens in [("learnt", "other", 3), ("kept", "start", 5)]:
        prompts = [f"{name} question {n}: what is {n * 37} + {n}?" for n in range(100)]
        answers = [f"x{text.encode().hex()}" for text in greedy(models / model, prompts, tokens)]
        write_frozen(folder / f"{name}.jsonl", prompts, answers)
    (folder / "graders.py").write_text(GRADERS)
    (folder / "holdlight.toml").write_text(CONFIG.format(models=models))
    return folder


def announce(run, step, folder):
    run.checkpoint(step, folder)
    return run.wait(step, 240)


def reads(running, after=0):
    sql = """SELECT "set", step FROM verdicts WHERE read_id > ? AND "set" != '*' ORDER BY step, "set" """
    return [(row["set"], row["step"]) for row in running.sql(sql, after)]


def head(running):
    return running.sql("SELECT max(seq) AS seq FROM events")[0]["seq"]


@pytest.mark.parametrize("engine", ENGINES)
def test_sets_are_read_at_their_own_cadence_and_a_forgotten_one_holds(sidecar, folder, models, engine):
    (folder / "holdlight.toml").write_text(CONFIG.format(models=models) + WATCHED)
    options = [f"--vllm-option={key}={value}" for key, value in SMALL_CACHE.items() if engine == "vllm"]
    running = sidecar(f"--engine={engine}", *options)
    with holdlight.connect(running.address, run="three") as run:
        assert run.wait(0, 240).sets["kept"].score == 1
        for step in (10, 20):
            run.scores(step, case_ids=range(99), scores=[1] * 99, set="agent")
            assert announce(run, step, models / "start").sets["kept"].state == "clear"
        assert list(run.verdict.sets) == ["learnt", "kept", "sampled", "agent"]
        assert 2 in run.verdict.sets["sampled"].pass_at
        assert announce(run, 30, models / "other").hold
        eventually(lambda: run.verdict.sets["learnt"].step == 30)
        assert (run.verdict.set, run.verdict.score, run.verdict.last_good_step) == ("kept", 1, 20)
    # A run's last checkpoint is read on every set.
    eventually(lambda: ("sampled", 30) in reads(running))
    assert [step for name, step in reads(running) if name == "sampled"] == [0, 20, 30]
    lengths = running.sql('SELECT "set", max(tokens) AS most FROM samples WHERE tokens > 0 GROUP BY ALL')
    assert {row["set"]: row["most"] for row in lengths} == {"learnt": 3, "kept": 5, "sampled": 2}


def test_only_a_set_that_is_new_is_read_again_and_a_new_grader_samples_nothing(sidecar, folder, models):
    config, running = folder / "holdlight.toml", sidecar("--engine=transformers")
    with holdlight.connect(running.address, run="changing") as run:
        announce(run, 10, models / "start")
        running.stop()
        before = head(running)
        config.write_text(config.read_text().replace("sets.kept", "sets.renamed") + WATCHED)
        running.start()
        assert announce(run, 20, models / "other").hold
        eventually(lambda: len(reads(running, before)) == 5)
        again = [("sampled", 0), ("sampled", 10), ("learnt", 20), ("renamed", 20), ("sampled", 20)]
        assert reads(running, before) == again

    running.stop()
    before = head(running)
    shutil.rmtree(running.data / "checkpoints")
    config.write_text(
        config.read_text().replace("max_tokens = 5", 'max_tokens = 5\ngrader = "graders.py:lenient"')
    )
    running.start()
    lifted = eventually(lambda: (s := running.status(run.id).verdict).set != "renamed" and s, 240)
    assert [(each.set, each.score.value) for each in lifted.sets[:2]] == [("learnt", 1), ("renamed", 1)]
    assert "The hold from step 20 is lifted: the grader changed" in lifted.summary
    assert reads(running, before) == [("renamed", 0), ("renamed", 10), ("renamed", 20)]
    generated = (
        "SELECT sum((detail ->> 'tokens')::INT) AS n FROM events WHERE kind = 'samples_graded' AND seq > ?"
    )
    assert running.sql(generated, before) == [{"n": 0}]
    assert running.sql("SELECT count(*) AS n FROM verdicts WHERE state = 'hold' AND \"set\" = 'renamed'")[0][
        "n"
    ]


def test_a_collapse_holds_on_a_first_block_and_prompts_of_several_runs_share_a_batch(
    sidecar, models, tmp_path
):
    (folder := tmp_path / "sidecar-0").mkdir()
    prompts = [f"What is {n * 37} + {n}?" for n in range(300)]
    answers = [f"x{text.encode().hex()}" for text in greedy(models / "start", prompts, 3)]
    write_frozen(folder / "many.jsonl", prompts, answers)
    (folder / "graders.py").write_text(GRADERS)
    flags = (
        "--frozen=many.jsonl --grader=graders.py:same --max-tokens=3 --dtype=float32 --engine=transformers"
    )
    running = sidecar(f"--model={models}/start", *flags.split())
    counts = "SELECT count(DISTINCT case_id) AS cases, count(*) AS samples FROM samples"
    with holdlight.connect(running.address, run="collapsing") as run:
        assert announce(run, 1, models / "start").state == "clear"
        assert announce(run, 2, models / "other").stop
        assert announce(run, 3, models / "other").stop
    assert [
        (row["cases"], row["samples"]) for row in running.sql(f"{counts} GROUP BY step ORDER BY step")
    ] == [(n, n) for n in (300, 300, 64, 300)]

    runs = [holdlight.connect(running.address, run=f"search-{number}") for number in range(4)]
    assert all(run.wait(0, 240) for run in runs)
    before = head(running)
    for number, run in enumerate(runs):
        run.checkpoint(1, prompt="" if number % 2 else "Say something else.")
    assert [run.wait(1, 240).score > 0.9 for run in runs] == [False, True, False, True]
    sql = "SELECT kind FROM events WHERE seq > ? AND kind IN ('read_started', 'read_finished') ORDER BY seq"
    order = running.sql(sql, before)
    assert "read_started read_started" in " ".join(row["kind"] for row in order)
    for run in runs:
        run.close()
