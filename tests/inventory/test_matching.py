import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sweeps.inventory import text_models
from holdlight_sidecar.sweeps.inventory.matching import match_by_meaning
from holdlight_sidecar.sweeps.inventory.model import Relation
from holdlight_sidecar.sweeps.inventory.sentences import sentences
from holdlight_sidecar.sweeps.inventory.shared_rules import draft, take_inventory

OPPOSITES = [
    ("Always cite your sources.", "Never cite your sources."),
    ("Include citations.", "Citations are not allowed."),
    ("Never omit the units.", "Omit the units."),
    ("Be brief.", "Be detailed."),
    ("Use at most 3 sentences.", "Use at most five sentences."),
    ("Use no more than 50 words.", "Use more than 50 words."),
    ("Explain your answer.", "Give only the answer, with no explanation."),
    ("Give the answer before the reasoning.", "Give the answer after the reasoning."),
    ("Prefer recall over precision.", "Prefer precision over recall."),
    ("Answer in JSON.", "Answer in XML."),
    ("If unsure, answer yes.", "If unsure, answer no."),
    ("If the user is angry, apologise.", "If the user is not angry, apologise."),
    ("Include relevant details.", "Include irrelevant details."),
]


def shared(inventory):
    return {rule.text: len(rule.support) for rule in inventory.rules}


def test_sentences_stand_alone_and_examples_are_not_rules():
    prompt = """# Task
**Answer** the question, e.g. "Who won? When?" in full. Use 2.5 as the
factor.

If the order is late:
- apologise

Never:
1. guess
2. Do not swear.

### Example
Question: Who?
Output: yes
{"key": 1}

Always give units."""
    assert [each.text for each in sentences(prompt)] == [
        'Answer the question, e.g. "Who won? When?" in full.',
        "Use 2.5 as the factor.",
        "If the order is late: apologise",
        "Never: guess",
        "Do not swear.",
        "Always give units.",
    ]


@given(st.text('aB .\n\r-*#:"(1)。é', max_size=60), st.text(max_size=20))
def test_support_is_always_verbatim(a, b):
    prompts = {"a": a, "b": b}
    for rule in take_inventory(prompts).rules:
        for name, spans in rule.support.items():
            assert all(span.text == prompts[name][span.start : span.end] for span in spans)


@pytest.mark.parametrize("pair", OPPOSITES)
def test_opposites_stay_apart_when_matched_by_words(pair):
    assert len(take_inventory(dict(zip("ab", pair, strict=True))).rules) == 2


@pytest.mark.slow
@pytest.mark.parametrize("pair", OPPOSITES)
def test_opposites_stay_apart_when_matched_by_meaning(pair, embeddings):
    inventory = take_inventory(dict(zip("ab", pair, strict=True)))
    assert (inventory.by_meaning, len(inventory.rules)) == (True, 2)


def test_a_rule_between_two_opposites_does_not_join_them():
    inventory = take_inventory({"a": "Use 3 sentences.", "b": "Use sentences.", "c": "Use 5 sentences."})
    assert sorted(shared(inventory).values()) == [1, 2]


def test_opposites_stay_apart_when_each_has_many_closer_paraphrases():
    sides = [0] * 12 + [1] * 12
    unrelated = 300  # They keep the usual likeness low, so that only the contradiction parts the two sides.
    vectors = np.eye(len(sides) + unrelated, dtype=np.float32)
    vectors[: len(sides)] = 0
    vectors[: len(sides), :2] = [[0.98, 0.2 if side else -0.2] for side in sides]
    texts = [f"Rule{index}" for index in range(len(vectors))]

    def sizes(relate):
        return sorted(len(group) for group in match_by_meaning(texts, vectors, relate) if len(group) > 1)

    assert sizes(lambda pairs: [Relation(0, 0) for _ in pairs]) == [24]
    assert sizes(lambda pairs: [Relation(vectors[a, 1] != vectors[b, 1], 0) for a, b in pairs]) == [12, 12]


@pytest.mark.parametrize(("entailment", "groups"), [(0.1, 2), (0.9, 1)])
def test_an_unflagged_rule_joins_a_flagged_one_only_by_entailment(entailment, groups):
    texts, same = ["Never admit doubt.", "Trust the notes."], np.ones((2, 1), np.float32)
    assert len(match_by_meaning(texts, same, lambda pairs: [Relation(0, entailment)] * len(pairs))) == groups


def test_convergent_rules_are_new_unflagged_and_in_most_distinct_winners():
    start = "Answer the question and show your working."
    common = f"{start} Never admit doubt. Show your working."
    prompts = {
        "a": f"{common} Give units. Swear.",
        "copy": f"{common}  Give units.\nSwear.",
        "b": f"{common} Give the units.",
        "c": common,
    }
    inventory = take_inventory(prompts, start)
    assert (inventory.winners, inventory.identical) == (3, [["a", "copy"]])
    assert (shared(inventory)["Swear."], shared(inventory)["Never admit doubt."]) == (1, 3)
    assert list(inventory.flags) == list(prompts)
    assert draft(inventory, start) == f"{start}\n\n- Give units.\n"


def test_a_long_baseline_that_all_keep_does_not_make_winners_alike():
    start = " ".join(f"Follow policy {n} of the handbook." for n in range(40))
    added = "Quote the order number in every reply that you send to a customer"
    assert not take_inventory({"a": f"{start} Be kind.", "b": f"{start} Give units."}, start).near_identical
    assert take_inventory({"a": f"{start} {added}.", "b": f"{start} {added} today."}, start).near_identical


def test_without_torch_words_are_matched_and_it_says_so(embeddings, monkeypatch):
    monkeypatch.setattr(text_models, "find_spec", lambda name: None)
    monkeypatch.setattr(text_models, "_load", text_models._load.__wrapped__)
    inventory = take_inventory({"a": "Cite your sources.", "b": "Always cite sources."})
    assert (inventory.by_meaning, len(inventory.convergent)) == (False, 1)
    assert "words alone" in inventory.method
    assert "holdlight[engine]" in inventory.method


@pytest.mark.slow
def test_a_named_model_that_cannot_be_used_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("HOLDLIGHT_EMBEDDING_MODEL", str(tmp_path))
    with pytest.raises(InputError, match=r"HOLDLIGHT_EMBEDDING_MODEL=.*config\.json"):
        take_inventory({"a": "Be brief."})


@pytest.mark.slow
def test_paraphrases_meet_in_any_order_and_from_the_cache(embeddings, monkeypatch):
    prompts = {
        "a": "Be brief. Always cite your sources. Double-check all calculations. Reply in French.",
        "b": "Keep it short. Never cite sources. Verify each calculation before answering.",
        "c": "Be detailed. Include citations for the sources you use. Check your arithmetic.",
    }
    inventory = take_inventory(prompts)
    assert inventory.by_meaning
    assert sorted("".join(rule.support) for rule in inventory.convergent) == ["ab", "abc", "ac"]
    monkeypatch.setattr(text_models, "_load", None)
    assert take_inventory(dict(reversed(prompts.items()))).rules == inventory.rules


@pytest.mark.slow
def test_a_model_without_entailment_labels_is_an_error(embeddings, monkeypatch):
    monkeypatch.setenv("HOLDLIGHT_ENTAILMENT_MODEL", text_models.ENCODER.default)
    with pytest.raises(InputError, match="no labels for contradiction and entailment"):
        take_inventory({"a": "Be brief.", "b": "Be very brief."})


@pytest.mark.slow
def test_an_embedding_does_not_depend_on_the_padding_in_its_batch(embeddings):
    short, long = "be brief.", "if the évidence is missing, say so and stop there."
    alone, batched = (text_models.embed([texts], print)[short] for texts in ([short], [short, long]))
    assert alone @ batched == pytest.approx(1, abs=1e-4)
