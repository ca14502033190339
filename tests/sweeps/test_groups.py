"""Runs that differ in more than their seed are told apart, compared, and never pooled."""

import json
from contextlib import suppress

import numpy as np
import pytest

import holdlight
from folding import Folding
from holdlight.v1.trainer_pb2 import RunInfo
from holdlight_sidecar.runs.groups import group_names
from holdlight_sidecar.runs.members import members
from holdlight_sidecar.stats.seeds import Cases

CASES = 300


def runs(*names, seeds=(1, 2), **facts):
    """Each name at each seed. A fact is a function of the name and the seed."""
    return [
        RunInfo(name=name.format(seed), seed=seed, **{key: of(name, seed) for key, of in facts.items()})
        for name in names
        for seed in seeds
    ]


@pytest.mark.parametrize(
    ("infos", "expected"),
    [
        (runs("grpo-s{}", "dapo-s{}"), ["grpo", "dapo"]),
        (runs("grpo", "dapo"), ["grpo", "dapo"]),
        (runs("grpo") + runs("dapo", seeds=(3, 4)), ["grpo", "dapo"]),
        (runs("lr-1e-5", "lr-3e-5", seeds=[0]), ["lr-1e-5", "lr-3e-5"]),
        (runs("n_4", "n_8", seeds=[0]), ["n_4", "n_8"]),
        (runs("a-s{0}-20270102-10{0}5", "b-s{0}-20270102-11{0}5"), ["a", "b"]),
        (runs("mon-{}", "tue-{}", group=lambda name, _: name[:3].upper()), ["MON", "TUE"]),
        (runs("kl-s{}", "free-s{}", group=lambda *_: "grpo"), ["grpo kl", "grpo free"]),
        (
            runs("a", "b", group=lambda *_: "grpo", config=lambda name, _: {"lr": name, "beta": "0"}),
            ["grpo lr=a", "grpo lr=b"],
        ),
        (runs("x", model=lambda _, seed: f"org/m{seed}"), ["model=m1", "model=m2"]),
        (
            runs("x", config=lambda _, n: {"judge": f"gpt-2024-0{n}-13"}),
            [f"judge=gpt-2024-0{n}-13" for n in "12"],
        ),
        (runs("x", config=lambda _, n: {"seed_prompt": str(n)}), ["seed_prompt=1", "seed_prompt=2"]),
        (runs("x", config=lambda _, n: {"data_dir": str(n)}), ["data_dir=1", "data_dir=2"]),
        (runs("brisk-fog", seeds=[1]) + runs("calm-sun", seeds=[2]), [""]),
        (runs("mon-s{}", group=lambda *_: "g") + runs("tue-s{}", seeds=[3], group=lambda *_: "g"), ["g"]),
        (
            runs(
                "x",
                config=lambda _, n: (
                    dict.fromkeys(["env.seed_id", "results_dir", "started_at", "wandb.id"], str(n))
                    | {"dump": f"/data/seed{n}/2027-01-02_10-0{n}-00"}
                ),
            ),
            [""],
        ),
    ],
)
def test_groups_are_told_by_group_config_and_name(infos, expected):
    assert list(dict.fromkeys(group_names(infos))) == expected


def test_two_settings_at_one_seed_are_neither_a_relaunch_nor_duplicates():
    log = Folding(engine="none")
    for run, rate in (("a", "1"), ("b", "2"), ("c", "2")):
        log.start(run, name="grpo", seed=0, config={"lr": rate})
        for step in range(3):
            log.round(run, step, f"x{step}", f"p{step}")
    assert [(each.name, each.run.id) for each in members(log.state.sweeps["s"])] == [
        ("lr=1/seed-0", "a"),
        ("lr=2/seed-0", "c"),
    ]
    assert not log.sweep.duplicates


@pytest.mark.parametrize(
    ("seeds", "spreads"), [((3, 3), (0.05, 0.05)), ((3, 6), (0.1, 0.01)), ((4, 4), (0, 0))]
)
def test_the_interval_between_groups_covers(seeds, spreads):
    rng, cases, missed = np.random.default_rng(0), Cases(np.arange(200), 10.0), 0
    for _ in range(200):
        a, b = (
            level
            + rng.normal(0, spread, (count, 1))
            + rng.normal(0, 0.3, 200)
            + rng.normal(0, 0.4, (count, 200))
            for level, count, spread in zip((0.1, 0), seeds, spreads, strict=True)
        )
        found = cases.between(a, b)
        missed += not found.low <= 0.1 <= found.high
    assert missed <= 17


def scores(level, *salt):
    rng = np.random.default_rng([round(100 * level), *salt])
    return (np.arange(CASES) / CASES + rng.normal(0, 0.05, CASES) < level).astype(float)


# Each method's levels on math and on chat. `dapo` gains more and forgets.
CURVES = {"grpo": ([0.4, 0.5, 0.55], [0.7, 0.7, 0.7]), "dapo": ([0.4, 0.6, 0.75], [0.7, 0.5, 0.3])}


@pytest.fixture(scope="module")
def sources(shared_sidecar, tmp_path_factory):
    """One sweep in a log and in a table: the flags for `report`, and a prefix and flags for `compare`."""
    lines = ["run,step,set,case_id,score"]
    for method, curves in CURVES.items():
        for seed in (1, 2, 3):
            name = f"{method}-s{seed}"
            with holdlight.connect(shared_sidecar.address, run=name, seed=seed, sweep="methods") as run:
                for step in range(3):
                    for place, set_name in enumerate(("math", "chat")):
                        read = scores(curves[place][step], seed, step, place)
                        run.scores(step, case_ids=range(CASES), scores=read, set=set_name)
                        lines += [f"{name},{step},{set_name},{case},{one}" for case, one in enumerate(read)]
                assert run.flush()
    (table := tmp_path_factory.mktemp("groups") / "scores.csv").write_text("\n".join(lines))
    where = ["--data", shared_sidecar.data]
    return {
        "log": ([*where, "--sweep", "methods"], "", where),
        "table": (["--scores", table], f"{table}:", []),
    }


@pytest.mark.parametrize("source", ["log", "table"])
def test_methods_are_compared_on_each_set_and_a_held_one_is_not_proposed(sources, source, holdlight_says):
    flags, prefix, where = sources[source]
    facts = json.loads(holdlight_says("report", *flags, "--json"))
    assert (facts["outcome"], facts["distinct_seeds"], facts["set"]) == ("groups_differ", 3, "math")
    assert facts["highest"].startswith("dapo")
    assert facts["proposal"].startswith("grpo")
    assert [each["held_on"] for each in facts["candidates"] if each["method"] == "dapo"] == [["chat"]] * 3
    levels = {each["name"]: each["score"] for each in facts["other_sets"]}
    assert [levels[name] for name in ("baseline", "grpo-s1", "dapo-s1")] == pytest.approx(
        [0.7, 0.7, 0.3], abs=0.03
    )
    text = " ".join(holdlight_says("report", *flags).split())
    assert all(said in text for said in ("On chat it is worse than grpo", "held on chat", "63% of runs"))

    compared = json.loads(holdlight_says("compare", f"{prefix}dapo", f"{prefix}grpo", *where, "--json"))[
        "sets"
    ]
    for reported, truth in zip(facts["group_differences"], (0.2, -0.4), strict=True):
        own = compared[reported["set"]]
        assert (own["ci_low"], own["ci_high"]) == pytest.approx((reported["low"], reported["high"]))
        assert own["ci_low"] < truth < own["ci_high"]
        assert (own["resolved"], own["seeds_a"], own["n"]) == (True, 3, CASES)
    early = json.loads(holdlight_says("compare", f"{prefix}dapo@0", f"{prefix}grpo@0", *where, "--json"))
    assert early["tied"]
    assert "never pooled" in holdlight_says("compare", f"{prefix}*po-s?", f"{prefix}grpo", *where, code=2)
    assert "in both" in holdlight_says("compare", f"{prefix}grpo", f"{prefix}grpo-s1", *where, code=2)


def test_one_seed_of_each_setting_says_nothing(shared_sidecar, holdlight_says):
    for rate, level in ((1e-5, 0.6), (3e-5, 0.7)):
        options = {"run": "rates", "seed": 0, "sweep": "rates", "config": {"lr": rate}}
        with holdlight.connect(shared_sidecar.address, **options) as run:
            for step, each in enumerate((0.4, level)):
                run.scores(step, case_ids=range(CASES), scores=scores(each))
            assert run.flush()
    where = ["--data", shared_sidecar.data, "--sweep", "rates"]
    facts = json.loads(holdlight_says("report", *where, "--json"))
    assert (facts["distinct_seeds"], facts["reproduces"], len(facts["methods"])) == (1, None, 2)
    assert "one seed of each" in holdlight_says("compare", "lr=3e-05", "lr=1e-05", *where)


def test_a_failed_seed_does_not_fail_another_methods_run_of_that_seed(shared_sidecar, holdlight_says):
    for name in ("works-s1", "crashes-s1"):
        with (
            suppress(MemoryError),
            holdlight.connect(shared_sidecar.address, run=name, seed=1, sweep="oom") as run,
        ):
            for step, level in enumerate((0.4, 0.6)):
                run.scores(step, case_ids=range(CASES), scores=scores(level))
            if name == "crashes-s1":
                raise MemoryError
    facts = json.loads(holdlight_says("report", "--data", shared_sidecar.data, "--sweep", "oom", "--json"))
    assert [(each["run"], each["failed"]) for each in facts["seeds"]] == [
        ("works-s1", False),
        ("crashes-s1", True),
    ]


def test_real_methods_that_single_seeds_would_part_are_tied(shared_data, holdlight_says):
    table = shared_data / "scores/gsm8k_rl_seeds.csv"
    tied = json.loads(holdlight_says("compare", f"{table}:spo_full", f"{table}:tasa_g4_safe", "--json"))
    assert (tied["tied"], tied["seeds_a"], tied["seeds_b"]) == (True, 9, 4)
    assert tied["more_seeds"] == 2 * tied["seeds_needed"] - 13
    assert "scores higher" in holdlight_says("compare", f"{table}:spo_full", f"{table}:drgrpo_g4_safe")
