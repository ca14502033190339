from types import SimpleNamespace

from holdlight_sidecar.engines.interface import Sample
from holdlight_sidecar.reads import timing


def test_prompts_are_warmed_then_take_turns_on_the_same_requests_until_time_is_up(monkeypatch):
    sent, clock = [], SimpleNamespace(now=0)

    def sample_all(_, requests):
        prompt = requests[0].policy_prompt
        sent.append((prompt, [request.id for request in requests]))
        clock.now += len(prompt)
        yield [Sample(request.id, "text", "stop", 1, 1) for request in requests]

    monkeypatch.setattr(timing, "sample_all", sample_all)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    cases = [SimpleNamespace(id=str(number), prompt="", tools=None) for number in range(50)]
    timed = timing.time_requests(None, cases, None, ["a", "bb", "a"], read_seconds=45)
    assert timed == {"a": [1] * 11, "bb": [2] * 11}  # a third of 45 s, at 1.5 s a request
    (_, batch), (_, again), *singles = sent
    assert batch == again
    assert singles[:4] == [("a", batch[:1]), ("bb", batch[:1]), ("bb", batch[1:2]), ("a", batch[1:2])]
