"""The example for DeepSpeed ZeRO, against one process."""

import re
from pydoc_data.topics import topics

import pytest
import torch
from ranks import REPOSITORY
from reference import torchrun
from torch.utils.data import DataLoader, DistributedSampler

STEPS = 30


def losses_alone():
    from ddp_gpt2 import Gpt2

    rows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, 33, 32)
    torch.manual_seed(0)
    model, losses = Gpt2(layers=2, heads=2, width=32, context=32), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _, batch in zip(range(STEPS), DataLoader(rows, 48, sampler=DistributedSampler(rows, 1, 0))):
        (loss := model(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_example_follows_one_process_and_moves_the_shares(stage, needs, monkeypatch):
    needs("deepspeed")
    monkeypatch.syspath_prepend(REPOSITORY / "examples")
    example = REPOSITORY / "examples/balanced_deepspeed.py"
    output = torchrun(example, "--stage", stage, "--steps", STEPS, "--delay", 0.02)
    steps = re.findall(r"loss ([\d.]+), shares \[(\d+), (\d+)\]", output)
    assert [float(loss) for loss, _, _ in steps] == pytest.approx(losses_alone(), abs=2e-4)
    assert max(int(fast) / int(slow) for _, fast, slow in steps) >= 2
