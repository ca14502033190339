"""Other ways to score a checkpoint on a frozen set. `reads.py` runs each in a process of its own.

A warm peer takes a checkpoint's folder on each line of its input, and answers with its seconds and score.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import workloads

ANSWER = "answer: "
Reader = Callable[[str], tuple[float, list[str]]]


def vllm_options(cases: list[dict], max_tokens: int) -> dict:
    """The fastest known on a CPU. They are the sidecar's, but for its lower limit on requests at once."""
    longest = max(len(json.dumps(case["prompt"])) for case in cases)
    return {
        "dtype": "float32",
        "enforce_eager": True,
        "enable_prefix_caching": True,
        "enable_chunked_prefill": False,
        "kv_cache_memory_bytes": 2 * 2**30,
        "max_model_len": min(8192, longest + max_tokens + 4096),
    }


def bare_vllm(model: str, cases: list[dict], max_tokens: int) -> Reader:
    """The limit: a swap and `generate`, on prompts that are tokens already."""
    import vllm

    engine = vllm.LLM(model, **vllm_options(cases, max_tokens))
    chats = [case["prompt"] for case in cases]
    rendered = engine.get_tokenizer().apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    prompts = [{"prompt_token_ids": tokens} for tokens in rendered]
    sampling = vllm.SamplingParams(temperature=0, max_tokens=max_tokens, detokenize=False)

    def read(folder: str) -> tuple[float, list[str]]:
        began = time.perf_counter()
        engine.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        engine.reset_prefix_cache()
        outputs = engine.generate(prompts, sampling, use_tqdm=False)
        spent = time.perf_counter() - began
        return spent, [engine.get_tokenizer().decode(each.outputs[0].token_ids) for each in outputs]

    return read


def transformers_generate(model: str, cases: list[dict], max_tokens: int, batch: int = 64) -> Reader:
    """As in a training loop, which has the weights in memory: loading them is not counted."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")

    def read(folder: str) -> tuple[float, list[str]]:
        policy = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        began, texts = time.perf_counter(), []
        for start in range(0, len(cases), batch):
            chats = [case["prompt"] for case in cases[start : start + batch]]
            inputs = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            rows = policy.generate(**inputs, do_sample=False, max_new_tokens=max_tokens)
            texts += tokenizer.batch_decode(rows[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return time.perf_counter() - began, texts

    return read


def lm_eval_arguments(frozen: Path, checkpoint: Path, max_tokens: int, folder: Path) -> list[str]:
    """For `python -m lm_eval`. Its task goes in `folder`."""
    cases = workloads.read_rows(frozen)
    task = {
        "task": "frozen",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(frozen)}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "{{prompt[1].content}}",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [], "do_sample": False, "max_gen_toks": max_tokens},
        "filter_list": [
            {
                "name": "last",
                "filter": [
                    {"function": "regex", "regex_pattern": r"(-?\d+)", "group_select": -1},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    folder.mkdir(exist_ok=True)
    (folder / "frozen.yaml").write_text(json.dumps(task))
    options = {"pretrained": str(checkpoint), **vllm_options(cases, max_tokens)}
    return [
        *("--model", "vllm", "--model_args", json.dumps(options), "--batch_size", "auto"),
        *("--tasks", str(folder / "frozen.yaml"), "--output_path", str(folder / "results")),
        *("--apply_chat_template", "--system_instruction", cases[0]["prompt"][0]["content"]),
    ]


if __name__ == "__main__":
    peer, model, frozen, max_tokens = sys.argv[1:]
    cases = workloads.read_rows(frozen)
    read = {"vllm": bare_vllm, "transformers": transformers_generate}[peer](model, cases, int(max_tokens))
    print(f"{ANSWER}null", flush=True)
    for line in sys.stdin:
        spent, texts = read(line.strip())
        right = [
            re.findall(r"-?\d+", text)[-1:] == [case["answer"]]
            for text, case in zip(texts, cases, strict=True)
        ]
        print(ANSWER + json.dumps([spent, sum(right) / len(right)]), flush=True)
