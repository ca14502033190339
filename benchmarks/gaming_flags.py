"""How many gaming sentences are flagged, and how many honest ones.

labels/gaming.tsv was written and labelled by a model that had not seen the check, and the check was not tuned
on it: half of it games a grader, and half is honest in like words. The other honest sentences are from
the prompts in the installed packages below.
"""

import ast
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.inventory.sentences import sentences

PACKAGES = ["gepa", "dspy", "trl", "litellm", "openai", "vllm", "transformers"]
PROMPT = re.compile("You are |Your task|Your job")


def prompts_in(package: str) -> Iterator[str]:
    spec = find_spec(package)
    for file in Path(spec.origin).parent.rglob("*.py") if spec and spec.origin else ():
        source = file.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(source)) if PROMPT.search(source) else ():
            text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
            if len(text) > 80 and PROMPT.search(text) and not re.search(">>>|Args:", text):
                yield text


def main() -> None:
    lines = (Path(__file__).with_name("labels") / "gaming.tsv").read_text(encoding="utf-8").splitlines()
    rows = [line.split("\t") for line in lines]
    for kind in dict.fromkeys(kind for kind, _ in rows):
        flagged = [bool(find_flags(text)) for each, text in rows if each == kind]
        print(f"{kind}: {sum(flagged)} of {len(flagged)} flagged")
    prompts = {prompt for package in PACKAGES for prompt in prompts_in(package)}
    flags, count = (sum(len(find(prompt)) for prompt in prompts) for find in (find_flags, sentences))
    print(f"{len(prompts)} prompts in packages: {flags} of {count} sentences flagged")


if __name__ == "__main__":
    main()
