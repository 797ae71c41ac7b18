"""Trains a GPT-2-shaped model on the bytes of a text, with DistributedDataParallel.

This is an ordinary PyTorch program. Both commands see the same batches, so their losses differ only
by rounding:

    anyccl run -- torchrun --nproc-per-node 2 examples/ddp_gpt2.py
    python examples/ddp_gpt2.py

They need a GPU. With `--backend gloo` they run on the CPU, and without anyccl.
"""

import argparse
import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

BYTE_VALUES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attention_in(x).unflatten(-1, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(y.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt2(nn.Module):
    def __init__(self, layers: int, heads: int, width: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(BYTE_VALUES, width))
        self.positions = nn.Parameter(0.01 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each byte of each row from those before it."""
        x = functional.embedding(text[:, :-1], self.tokens) + self.positions
        logits = self.norm(self.blocks(x)) @ self.tokens.T
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's manual")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=8, help="over all processes")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl")
    parser.add_argument("--losses", type=Path, help="a JSON file to write them to")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    rank, size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    manual = "\n".join(topics.values()).encode()
    text = torch.tensor(list(options.text.read_bytes() if options.text else manual))
    if options.batch % size or len(text) <= options.context:
        raise SystemExit("the batch must divide evenly, and the text fill a context")

    device = torch.device("cpu")
    if options.backend == "nccl":
        if not torch.cuda.is_available():
            raise SystemExit("PyTorch sees no GPU; balanced_training.py trains on CPU ranks")
        gpu = int(os.getenv("LOCAL_RANK", "0")) % torch.cuda.device_count()
        device = torch.device("cuda", gpu)
        torch.cuda.set_device(device)

    # Weights and batches are drawn on the CPU, so that they are the same with any GPU.
    torch.manual_seed(0)
    model: nn.Module = Gpt2(options.layers, options.heads, options.width, options.context)
    model.to(device)
    starts = torch.randint(len(text) - options.context, (options.steps, options.batch))
    rows = text.unfold(0, options.context + 1, 1)
    if size > 1:
        dist.init_process_group(options.backend)
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)

    losses = []
    for step, batch in enumerate(starts):
        loss = model(rows[batch.chunk(size)[rank]].to(device))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        warm_up.step()

        loss = loss.detach()
        if size > 1:
            dist.all_reduce(loss)
        losses.append(loss.item() / size)
        if rank == 0:
            print(f"step {step + 1:3}  loss {losses[-1]:.6f}", flush=True)

    if rank == 0 and options.losses:
        parameter_bytes = sum(parameter.nbytes for parameter in model.parameters())
        report = {"losses": losses, "parameter_bytes": parameter_bytes}
        options.losses.write_text(json.dumps(report))
    if size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
