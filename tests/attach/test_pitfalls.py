"""Failures that trainers' users report, and that no test of a single part covers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import holdlight
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.grading import GraderPool
from models import edited_copy, greedy

pytestmark = pytest.mark.slow


@pytest.fixture
def run(reading, request):
    with holdlight.connect(reading.address, run=request.node.name) as connected:
        assert connected.wait(0, 200).score == 1
        yield connected


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def test_a_sharded_bfloat16_save_is_read_as_its_own_weights(reading, run, models, tmp_path):
    rounded = load(models / "other").bfloat16()
    rounded.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    assert len(list(tmp_path.glob("saved/*.safetensors"))) > 1
    run.checkpoint(1, tmp_path / "saved")
    assert run.wait(1, 200).score < 0.5
    rounded.float().save_pretrained(widened := edited_copy(models / "other", tmp_path / "widened", dict))
    samples = reading.sql("FROM samples WHERE run_id = ? AND step = 1 AND case_id = 'case-3'", run.id)
    assert [each["completion"] for each in samples] == greedy(widened, ["A frozen question, number 3"], 4)


def test_one_folder_overwritten_at_every_save_never_scores_the_wrong_weights(reading, run, models, tmp_path):
    policies = [load(models / "start"), load(models / "other")]
    for step in range(1, 7):
        policies[step % 2].save_pretrained(tmp_path / "latest")
        run.checkpoint(step, tmp_path / "latest")
    assert run.wait(6, 200).score == 1
    for verdict in reading.sql("FROM verdicts WHERE run_id = ?", run.id):
        if verdict["score"] is None:
            assert "overwritten" in verdict["summary"]
        else:
            assert (verdict["score"] == 1) == (verdict["step"] % 2 == 0)


def test_a_merged_lora_that_equals_the_base_model_is_called_out(run, models, tmp_path):
    from peft import PeftModel

    adapted = PeftModel.from_pretrained(load(models / "start"), models / "adapter")
    adapted.unload().save_pretrained(tmp_path / "merged")
    run.checkpoint(1, tmp_path / "merged")
    assert "identical" in run.wait(1, 200).summary


def test_truncation_is_said_at_the_baseline_and_when_it_changes(run, models, tmp_path):
    def end_at_once(tensors):
        end, assistant = 1, 5
        tensors = {name: tensor * ("layers" not in name) for name, tensor in tensors.items()}
        tensors["model.embed_tokens.weight"][end] = 10 * tensors["model.embed_tokens.weight"][assistant]
        return tensors

    assert "hit the token limit" in run.verdict.summary
    run.checkpoint(1, edited_copy(models / "start", tmp_path / "terse", end_at_once))
    assert "truncation went from" in run.wait(1, 200).summary.lower()


def test_the_math_grader_works_off_the_main_thread_and_cannot_hang():
    case = Case("1", "Half?", r"\frac{1}{2}")
    completions = [r"\boxed{0.5}", r"\boxed{9^{9^{9^{9}}}}", r"\boxed{\frac{2}{4}}"]
    with GraderPool("math", workers=1, timeout=2) as pool, ThreadPoolExecutor() as thread:
        grades = thread.submit(pool.grade, [(case, text) for text in completions]).result()
    assert [grade.score for grade in grades] in ([1, None, 1], [1, 0, 1])
