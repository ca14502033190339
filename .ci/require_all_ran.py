"""Fails if a test was skipped, or if none ran on vLLM where there is a build of it."""

import platform
import sys
from xml.etree import ElementTree

cases = list(ElementTree.parse(sys.argv[1]).iter("testcase"))
on_vllm = [case for case in cases if "[vllm" in case.attrib["name"]]
on_verl = [case for case in cases if case.attrib["classname"].endswith("test_verl")]
excused = [] if platform.machine() == "x86_64" else on_vllm + on_verl
skipped = [case.attrib["name"] for case in cases if case.find("skipped") is not None and case not in excused]
if skipped or not on_vllm:
    sys.exit(f"these tests did not run: {', '.join(skipped) or 'any on vLLM'}")
