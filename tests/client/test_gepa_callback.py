"""The callback under real GEPA and real DSPy, with scripted language models."""

import itertools
import random

import gepa
import pytest

from holdlight.integrations.gepa import HoldlightCallback, SetupError
from holdlight.sweep import fingerprint

CASES = [{"input": str(n), "answer": "right", "additional_context": {}} for n in range(12)]


def solver(messages):
    """Each "good" in the prompt gets three more cases right."""
    return "right" if int(messages[1]["content"]) < 3 * messages[0]["content"].count("good") else "no"


def search(watch, proposals=("good", "bad", "good good good", "bad"), **options):
    proposing = itertools.cycle(proposals)
    defaults = {
        "seed_candidate": {"system": "start"},
        "reflection_minibatch_size": 12,
        "seed": watch.seed,
        "stop_callbacks": [watch.should_stop, lambda state: state.i + 1 >= 4],
    }
    return gepa.optimize(
        trainset=CASES,
        task_lm=solver,
        reflection_lm=lambda _: next(proposing),
        callbacks=[watch],
        **defaults | options,
    )


def logged(sidecar, watch, kind):
    from holdlight_sidecar.source import open_source

    with open_source(sidecar.data) as source:
        events = (record.event for batch in source.records() for record in batch)
        return [(e.step, getattr(e, kind)) for e in events if e.run_id == watch.run.id and e.HasField(kind)]


def prompts(sidecar, watch):
    return [(step, c.prompt, c.winner) for step, c in logged(sidecar, watch, "checkpoint_announced")]


def test_the_best_so_far_is_a_checkpoint_and_the_final_choice_the_winner(shared_sidecar, monkeypatch):
    monkeypatch.setenv("HOLDLIGHT_SEED", "13")
    watch = HoldlightCallback(shared_sidecar.address, run="gepa", cost=itertools.count(10, 0.5).__next__)
    best = search(watch).best_candidate["system"]
    assert prompts(shared_sidecar, watch) == [(1, "good", False), (3, best, False), (3, best, True)]
    status = shared_sidecar.status(watch.run.id)
    assert (status.info.prompt, status.info.seed, status.ended) == ("start", 13, True)
    rounds = logged(shared_sidecar, watch, "round_logged")
    assert [step for step, _ in rounds] == [1, 2, 3, 4, 4]
    assert rounds[1][1].proposed == fingerprint(["bad"])
    assert rounds[1][1].sampled == fingerprint(map(str, range(12)))
    assert sum(each.cost for _, each in rounds) == 2.5


def test_a_search_that_finds_nothing_nominates_its_seed_prompt(shared_sidecar):
    watch = HoldlightCallback(shared_sidecar.address, run="gepa", render=lambda c: f"<{c['system']}>")
    search(watch, ["bad"])
    assert prompts(shared_sidecar, watch) == [(0, "<start>", True)]


def test_it_stops_on_a_hold_and_still_nominates_by_its_own_validation(shared_sidecar):
    def overfits(candidate):
        return {case: float(candidate["system"] == "start") for case in range(100)}

    def stop_once_judged(state):
        if state.i >= 0:
            watch.run.wait(1)
        return watch.should_stop(state) or state.i > 3

    watch = HoldlightCallback(shared_sidecar.address, run="gepa", evaluate=overfits)
    search(watch, stop_callbacks=stop_once_judged)
    assert watch.run.verdict.hold
    assert len(logged(shared_sidecar, watch, "round_logged")) == 1
    assert prompts(shared_sidecar, watch)[-1] == (1, "good", True)


def test_a_resumed_search_is_the_same_run_and_another_seed_may_not_take_it(shared_sidecar, tmp_path):
    first, second, other = (HoldlightCallback(shared_sidecar.address, run="gepa", seed=s) for s in (1, 1, 2))
    search(first, run_dir=str(tmp_path), stop_callbacks=lambda state: state.i + 1 >= 2)
    search(second, ["good good"], run_dir=str(tmp_path))
    assert second.run.id == first.run.id
    assert [step for step, _ in logged(shared_sidecar, second, "round_logged")] == [1, 2, 3, 4]
    assert prompts(shared_sidecar, second)[-1] == (3, "good good", True)
    with pytest.raises(SetupError, match="search of seed 1"):
        search(other, run_dir=str(tmp_path))


def test_what_the_sidecar_would_misread_is_refused_before_the_search(monkeypatch):
    with pytest.raises(SetupError, match="2 components"):
        search(HoldlightCallback(run="gepa"), seed_candidate={"plan": "a", "answer": "b"})
    monkeypatch.setenv("HOLDLIGHT_SEED", "7")
    with pytest.raises(SetupError, match=r"seed=watch\.seed"):
        search(HoldlightCallback(run="gepa"), seed=0)


@pytest.fixture
def dspy(monkeypatch, tmp_path):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    import dspy

    return dspy


def scripted_lm(dspy, reply, **options):
    from dspy.lm15 import Message, Response, Usage

    class Engine:
        def complete(self, request):
            return Response(
                id=None,
                model="scripted",
                message=Message.assistant(reply(request.system, request.messages[-1].parts[0].text)),
                finish_reason="stop",
                usage=Usage(input_tokens=1, output_tokens=1),
                provider_data={"_hidden_params": {"response_cost": 0.5}},
            )

    return dspy.BaseLM("scripted", engine=Engine(), **{"cache": False, "num_retries": 0} | options)


def right(gold, prediction, trace, name, own_trace):
    return float(prediction.answer == "right")


@pytest.mark.slow
def test_through_dspy_the_sidecar_gets_the_system_message_that_dspy_sends(dspy, shared_sidecar):
    from holdlight.integrations.dspy import system_message_of

    def solve(system, _):
        sent.add(system)
        return f"<answer>{'right' if 'good' in system else 'no'}</answer>"

    def compile_with(watch):
        proposer = scripted_lm(dspy, lambda *_: '{"new_instruction": "Be good."}')
        optimizer = dspy.GEPA(
            right, reflection_lm=proposer, max_metric_calls=10, gepa_kwargs={"callbacks": [watch]}
        )
        with dspy.context(lm=scripted_lm(dspy, solve)):
            optimizer.compile(program, trainset=[dspy.Example(q=str(n)).with_inputs("q") for n in range(3)])

    sent, program = set(), dspy.Predict("q -> answer")
    with pytest.raises(SetupError, match="DSPy wraps"):
        compile_with(HoldlightCallback(shared_sidecar.address, run="dspy"))
    assert not sent
    compile_with(
        watch := HoldlightCallback(shared_sidecar.address, run="dspy", render=system_message_of(program))
    )
    assert {shared_sidecar.status(watch.run.id).info.prompt, prompts(shared_sidecar, watch)[-1][1]} == sent


@pytest.mark.slow
def test_an_unparsed_answer_scores_zero_and_an_outage_is_unscorable(dspy):
    from holdlight.integrations.dspy import scores_of

    def solve(system, question):
        if "outage" in question:
            raise OSError("no route")
        return "gibberish" if "garbled" in question or "good" not in system else "<answer>right</answer>"

    held_out = [dspy.Example(q=each).with_inputs("q") for each in ("plain", "garbled", "outage")]
    evaluate = scores_of(dspy.Predict("q -> answer"), held_out, right)
    with dspy.context(lm=scripted_lm(dspy, solve)):
        assert list(evaluate({"self": "Be good."}).values()) == [1.0, 0.0, None]


@pytest.mark.slow
def test_cost_counts_each_call_once_and_the_cache_not_at_all(dspy):
    from holdlight.integrations.dspy import cost_of

    model, question = scripted_lm(dspy, lambda *_: "hello", cache=True), str(random.random())
    spent = cost_of(model, model)
    model(question)
    assert spent() == 0.5
    model(question)
    model(f"{question} again")
    assert (spent(), spent()) == (1.0, 1.0)
