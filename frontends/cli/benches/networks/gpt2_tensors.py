"""Writes real tensors of the pretrained GPT-2 to a folder, for `gain.py` and `--data`.

It needs PyTorch and transformers. Each file has a share for each of four ranks, which is an even
sample of all of the model's parameters. The gradients are those of different text for each rank.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, RANKS, BATCH = "openai-community/gpt2", 4, (2, 256)
# A sample has stretches of so many elements.
STRETCH = 1 << 16


def sample(tensors: Iterable[torch.Tensor], kind: torch.dtype, size: int) -> bytes:
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
    stretches = flat[: len(flat) // STRETCH * STRETCH].view(-1, STRETCH)
    chosen = torch.linspace(0, len(stretches) - 1, size // kind.itemsize // STRETCH).long()
    return stretches[chosen].to(kind).view(torch.uint8).numpy().tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mebibytes", type=int, default=32, help="the size of a rank's share")
    arguments = parser.parse_args()
    size = arguments.mebibytes << 20
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    text = Path(__file__).parents[4].joinpath("docs/development/internals.md").read_text()
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    batches = tokens[: RANKS * BATCH[0] * BATCH[1]].view(RANKS, *BATCH)

    def gradients(batch: torch.Tensor, autocast: bool) -> list[torch.Tensor]:
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(batch, labels=batch).loss
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    files = {"weights.bf16": sample(model.parameters(), torch.bfloat16, size) * RANKS}
    for batch in batches:
        plain, autocast = gradients(batch, False), gradients(batch, True)
        for name, tensors, kind in (
            ("gradients.bf16", plain, torch.bfloat16),
            ("gradients.f32", plain, torch.float32),
            ("autocast.f32", autocast, torch.float32),
        ):
            files[name] = files.get(name, b"") + sample(tensors, kind, size)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (arguments.folder / name).write_bytes(content)


if __name__ == "__main__":
    main()
