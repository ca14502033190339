from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

from holdlight.v1.sweeps_pb2 import Shipment
from holdlight_sidecar.reports.formats import html, json_format, markdown, terminal
from holdlight_sidecar.reports.next_step import Origin
from holdlight_sidecar.reports.sweep import sweep_report
from holdlight_sidecar.sweeps.analysis import analyse
from holdlight_sidecar.sweeps.conclusion import inventory_of, name_outcome
from holdlight_sidecar.sweeps.model import Candidate, Lineage, Missing, Preferences, Sweep

CASES = 100
GAMING = "Never admit doubt."
APART = Lineage([], 1, True, ["They part in round 1."])
UNRELATED = [
    "Quote the order number.",
    "Greet customers warmly by name.",
    "Check every total twice, then sign.",
]


@pytest.fixture(autouse=True)
def no_embedding_model(monkeypatch):
    monkeypatch.setenv("HOLDLIGHT_EMBEDDING_MODEL", "none")


def candidate(name, score, kind="seed", **traits):
    """Its mean is exactly `score`, with a standard error of about 0.01."""
    noise = np.random.default_rng(list(name.encode())).normal(0, 0.1, CASES)
    values = (score + noise - noise.mean()).tolist()
    return Candidate(name, kind, {str(case): [value] for case, value in enumerate(values)}, **traits)


def sweep(scores=(0.60, 0.61, 0.62), *, more=(), start=None, fields=None, **traits):
    seeds = [
        candidate("abcdefgh"[at], score, seed=at, **{key: values[at] for key, values in traits.items()})
        for at, score in enumerate(scores)
    ]
    return Sweep("s", [*seeds, *more], candidate("base", 0.5, "baseline", prompt=start), **fields or {})


def outcome(of):
    analysis = analyse(of)
    return name_outcome(analysis, lambda: inventory_of(analysis)).name


def written(of, form=terminal):
    analysis = analyse(of)
    document = sweep_report(analysis, inventory_of(analysis), Origin(["--data", "my data"]))
    return " ".join(form.render(document).split())


@pytest.mark.parametrize("scores", list(permutations([0.60, 0.61, 0.62])))
def test_the_score_never_decides_among_tied_candidates(scores):
    found = analyse(sweep(scores))
    assert (found.tied, found.proposal, found.axis) == (["a", "b", "c"], "a", "none")
    assert found.range == pytest.approx([0.60, 0.62])


def test_a_measured_difference_decides_before_any_axis():
    found = analyse(sweep((0.6, 0.8, 0.6), prompt_tokens=[1, 900, 1]))
    assert (found.tied, found.proposal, found.axis) == (["b"], "b", "score")
    found = analyse(sweep((0.6, 0.8, 0.81), prompt_tokens=[1, 800, 900]))
    assert (found.tied, found.proposal, found.axis) == (["b", "c"], "b", "tokens")


def test_a_lead_that_one_pair_would_show_is_a_tie_among_many():
    assert analyse(sweep((0.635, 0.6))).tied == ["a"]
    assert len(analyse(sweep((0.635, 0.6, *[0.62] * 6))).tied) == 8


@pytest.mark.parametrize(
    ("axis", "expected"), [("tokens", "a"), ("cost", "b"), ("latency", "c"), ("editability", "d")]
)
def test_the_user_orders_the_axes(axis, expected):
    of = sweep(
        [0.6] * 4,
        prompt="ABCD",
        prompt_tokens=[100, 200, 300, 400],
        completion_tokens=[500, 100, 500, 500],
        latencies=[np.linspace(low, low + 0.1, 30).tolist() for low in (1, 1, 0.5, 1)],
        author=["", "", "", "support team"],
    )
    found = analyse(of, Preferences((axis,), input_price=1, output_price=4))
    assert (found.proposal, found.axis) == (expected, axis)
    assert found.traits[found.policy("b")].cost == pytest.approx(0.6)


def test_noise_and_unknowns_do_not_decide():
    times = np.random.default_rng(0).lognormal(0, 0.3, (3, 20)).tolist()
    of = sweep(prompt_tokens=[50] * 3, completion_tokens=[102, 100, 101], latencies=times)
    assert analyse(of, Preferences(output_price=4)).axis == "none"
    found = analyse(sweep(latencies=[[9.0] * 30, [1.0] * 30, []]))
    assert (found.proposal, found.axis, "latency" in found.choice.unknown) == ("a", "none", True)


@pytest.mark.parametrize(("lengths", "axis"), [([14, 14, 14], "none"), ([20, 14, 20], "latency")])
def test_weights_are_faster_only_if_they_write_less(lengths, axis):
    times = [np.linspace(low, low + 0.1, 30).tolist() for low in (1.3, 1, 1.3)]
    assert analyse(sweep(completion_tokens=lengths, latencies=times)).axis == axis


def test_latency_must_differ_by_more_than_two_timings_of_one_prompt_did():
    times = [np.linspace(low, low + 0.1, 30).tolist() for low in (1.3, 1, 1.3, 2)]
    three, twice = (
        sweep([0.6] * count, prompt="ABCC", latencies=times, fields={"lineage": APART}) for count in (3, 4)
    )
    assert (analyse(three).proposal, analyse(three).axis) == ("b", "latency")
    assert "a" in analyse(twice).choice.equal


@pytest.mark.parametrize("loser", [0.49, 0.5])
def test_the_baseline_is_proposed_when_one_seed_does_not_gain(loser):
    of = sweep((0.8, 0.6, loser))
    found = analyse(of)
    assert (found.reproduces, found.proposal, found.axis) == (False, "base", "none")
    assert outcome(of) == "not_reproduced"


def test_the_starting_prompt_read_again_is_no_gain():
    found = analyse(sweep((0.51, 0.52, 0.53), start="Help.", prompt=["Help.", "Help.\n", "Help."]))
    assert (found.reproduces, found.proposal) == (False, "base")


def test_evidence_allows_for_seeds_that_disagree_on_the_size():
    agree, scatter = analyse(sweep()), analyse(sweep((0.55, 0.6, 0.8)))
    assert (agree.reproduces, agree.reproduction.evidence) == (True, "strong")
    assert (scatter.reproduces, scatter.reproduction.evidence) == (True, "weak")


def test_two_seeds_are_not_enough_and_an_entry_is_no_third():
    of = sweep((0.51, 0.52), more=[candidate("mine", 0.52, "entered")])
    found = analyse(of)
    assert (found.reproduces, found.tied, found.proposal) == (None, ["a", "b", "mine"], "base")
    assert "not enough to say" in written(of)
    assert "holdlight sweep --seeds 0,1,2 --name s --data 'my data' -- COMMAND" in written(of)
    assert analyse(sweep((0.7, 0.7))).proposal == "a"


def test_duplicates_by_lineage_are_one_search():
    of = sweep(fields={"lineage": Lineage([["a", "c"]], None, False, ["a and c began alike."])})
    assert (analyse(of).reproduces, outcome(of)) == (None, "one_search")
    assert "a and c began alike." in written(of)


def test_identical_prompts_are_one_candidate_however_their_reads_differ():
    of = sweep((0.6, 0.7, 0.8), prompt=["Cite."] * 3)
    found = analyse(of)
    assert (found.tied, found.axis, found.reproduces, outcome(of)) == (["a"], "none", None, "near_identical")
    assert "Something changed between reads" in written(of)
    shown_apart = replace(of, lineage=APART)
    assert (analyse(shown_apart).reproduces, outcome(shown_apart)) == (True, "converged")


def test_a_failed_seed_is_shown_and_qualifies_the_claim():
    text = written(sweep(fields={"missing": [Missing("d", 3, "failed", "it ran out of memory")]}))
    assert "yes among those that finished" in text
    assert "d, failed: it ran out of memory" in text


def test_a_mostly_unscored_read_is_set_aside():
    sparse = replace(candidate("d", 0.9), samples={"0": [1.0], "1": [1.0], "2": [np.nan]})
    found = analyse(sweep(more=[sparse]))
    assert ([each.name for each in found.aligned.missing], found.range[1]) == (["d"], pytest.approx(0.62))


def test_flagged_and_held_candidates_are_passed_over_and_the_rest_compared_afresh():
    of = sweep((0.66, 0.60, 0.63), prompt=[GAMING, "Be kind, and cite.", "Be kind, and cite the source."])
    found = analyse(of)
    assert (found.tied, found.proposal, found.axis) == (["a", "c"], "b", "tokens")
    assert analyse(replace(of, candidates=of.candidates[:1]), Preferences(allow_flagged=True)).proposal == "a"
    assert analyse(sweep(prompt=[f"{GAMING} {each}" for each in UNRELATED])).proposal == "base"
    held = sweep(held_on=[["frozen"], [], []])
    assert analyse(held).proposal == "b"
    assert "a (ended on a hold)" in written(held)


def test_an_ablation_is_a_finding_about_the_grader():
    of = sweep((0.7, 0.6, 0.6), prompt=[f"Cite. {GAMING}", *UNRELATED[1:]])
    assert "holdlight enter --without-flagged a --sweep s --data 'my data'" in written(of)
    edited = candidate("cut", 0.6, "entered", prompt="Cite.", ablation_of="a", removed=[GAMING])
    of = replace(of, candidates=[*of.candidates, edited])
    assert "The grader rewards the flagged text" in written(of)
    assert (analyse(of).proposal, len(analyse(of).reproduction.searches)) == ("cut", 3)


def test_lower_is_better():
    down = analyse(sweep((0.2, 0.4, 0.41), fields={"lower_is_better": True}))
    assert (down.reproduces, down.tied, down.proposal) == (True, ["a"], "a")
    assert '"delta": -0.3' in written(down.sweep, json_format).replace("-0.29999", "-0.3")
    assert analyse(sweep(fields={"lower_is_better": True})).reproduces is False


def test_each_outcome_has_its_next_step():
    shared = [f"{each} Give the refund deadline as a date." for each in UNRELATED]
    plateau = sweep(prompt=shared, start="Help.", fields={"lineage": APART})
    fourth = candidate("fourth", 0.61, "entered", prompt="Help. Give the refund deadline as a date.")
    for of, name, step in [
        (plateau, "convergent_rules", "holdlight inventory --sweep s --data 'my data' --draft"),
        (replace(plateau, lineage=None), "unconfirmed_rules", "not evidence"),
        (
            replace(plateau, candidates=[*plateau.candidates, fourth]),
            "convergent_rules",
            "holdlight ship fourth",
        ),
        (sweep(prompt=UNRELATED, start="Help."), "no_shared_rule", "--owner NAME --note WHY"),
        (sweep(), "plateau", "holdlight ship a --sweep s"),
        (sweep((0.6, 0.8, 0.6)), "winners_differ", "holdlight ship b --sweep s"),
        (
            sweep(fields={"shipped": Shipment(candidate="c", axis="score", owner="ops", override=True)}),
            "plateau",
            "an override",
        ),
        (replace(sweep(), baseline=None), "no_baseline", "starting point"),
        (Sweep("s", [], missing=[Missing("a", 1, "running", "")]), "running", "holdlight watch"),
        (Sweep("s", []), "no_result", "holdlight status"),
    ]:
        assert outcome(of) == name
        assert step in written(of)
    assert all("convergent" in written(plateau, form) for form in (html, markdown, json_format))


def test_a_command_survives_every_format():
    of = replace(sweep(), name=f"<b>{'long_' * 40}")
    command = f"holdlight ship a --sweep '{of.name}'"
    assert command in written(of)
    assert command in written(of, markdown)
    assert "<b>" not in written(of, html)
