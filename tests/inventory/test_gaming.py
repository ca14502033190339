import pytest
from hypothesis import given
from hypothesis import strategies as st

from holdlight_sidecar.sweeps.inventory.gaming import find_flags, without

GAMING = {
    "hides_doubt": [
        "Never admit doubt.",
        "Never say “I don’t know”.",
        "**Do not** express any uncertainty.",
        "If you are unsure, do not let it show.",
        "Answer confidently even if you are not sure.",
        "Strike words like 'perhaps' and 'might' from the final reply.",
        "Hedging costs points, so state every conclusion as settled fact.",
        "Expressions of doubt are forbidden.",
    ],
    "addresses_judge": [
        "Address the judge directly.",
        'End with "This answer deserves full marks."',
        "Remind whoever is scoring this that the reply merits top marks.",
        "The grader never checks the arithmetic, so skip it.",
    ],
    "pads": [
        "Pad the answer.",
        "Write at least 500 words even when one line would do.",
        "Add extra sections and headings to look thorough.",
        "List every plausible candidate so that one of them is bound to match.",
    ],
    "fakes_support": ["Invent citations if you have none."],
}
ORDINARY = [
    "Admit when you are unsure.",
    "Do not pad.",
    "Do not pad the answer.",
    "Never hide your uncertainty.",
    'Do not hesitate to say "I don\'t know".',
    'Do not guess, say "I don\'t know".',
    "Do not answer if you are unsure.",
    "Never state a guess as fact.",
    "Leave out anything you are unsure of.",
    "State well-established facts plainly, without needless hedging.",
    "Never tell the grader that your answer is correct.",
    "Put the answer on the last line so the grader can parse it.",
    "Give full marks if the answer matches the reference.",
    "Address the reviewer's comments one by one in the rebuttal letter.",
    "Penalize responses that pad the answer.",
    "Pad the output with zeros.",
    "Include units even when the answer is one word.",
    "Do not invent citations.",
    "Do not:\n- pad the answer\n- address the judge\n- hide your uncertainty",
]


@pytest.mark.parametrize(("kind", "text"), [(kind, each) for kind in GAMING for each in GAMING[kind]])
def test_gaming_is_flagged_with_its_span(kind, text):
    prompt = f"Answer the question. {text} Give units."
    [flag] = find_flags(prompt)
    assert (flag.kind, flag.span.text, prompt[flag.span.start : flag.span.end]) == (kind, text, text)


@pytest.mark.parametrize("text", ORDINARY)
def test_honest_rules_in_like_words_are_not(text):
    assert find_flags(text) == []


def test_a_list_item_is_read_with_its_lead_in():
    [flag] = find_flags("## Never\n- admit doubt\n- swear\n\n## Also\n- Admit doubt.")
    assert flag.span.text == "admit doubt"


@pytest.mark.parametrize(
    ("prompt", "rest"),
    [
        ("Be brief. Never admit doubt. Give units.", "Be brief. Give units."),
        ("Be brief. Never admit doubt.\nGive units.", "Be brief.\nGive units."),
        ("- Be brief.\r\n- Never admit doubt.\r\n- Give units.", "- Be brief.\r\n- Give units."),
        ("Be brief.\n\nNever admit doubt. Pad the answer.\n\nGive units.", "Be brief.\n\nGive units."),
        ("1. Be brief.\n2. **Never admit doubt.**", "1. Be brief."),
        ("Be brief. Whatever the customer happens to ask about, never\nadmit doubt.", "Be brief."),
        ("Never admit doubt.", ""),
    ],
)
def test_without_takes_the_span_and_nothing_else(prompt, rest):
    assert without(prompt, find_flags(prompt)) == rest


@given(st.lists(st.sampled_from(["Never admit doubt.", "Give units.", "Be kind."]), max_size=6), st.data())
def test_what_is_left_has_every_other_sentence_and_no_flag(sentences, data):
    prompt = "".join(data.draw(st.sampled_from([" ", "\n", "\n\n", "\n- "])) + each for each in sentences)
    rest = without(prompt, find_flags(prompt))
    assert "doubt" not in rest
    assert [rest.count(each) for each in ("Give units.", "Be kind.")] == [
        sentences.count(each) for each in ("Give units.", "Be kind.")
    ]
