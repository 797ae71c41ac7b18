"""The benchmark of unequal ranks runs, at a size whose figures mean nothing."""

import re

import pytest
from ranks import REPOSITORY
from reference import torchrun


@pytest.mark.parametrize(
    ("loop", "cases"),
    [("trainer", ["even split", "balanced"]), ("fsdp2", ["even split", "balanced", "equal ranks"])],
)
def test_it_reports_each_case(loop, cases, needs):
    needs("transformers", "accelerate")
    sizes = "--batch 12 --context 8 --width 8 --layers 1 --rounds 2 --steps 2 --disturbance inf"
    output = torchrun(REPOSITORY / "frontends/python/benches/balance.py", loop, *sizes.split())
    found = re.findall(r"(?m)^(.+): .* of the sum, with shares \[(\d+), (\d+)\]", output)
    assert [(name, int(a) + int(b)) for name, a, b in found] == [(name, 12) for name in cases]
