"""Times DDP steps of GPT-2 under autocast on a shaped link, with and without anyccl under PyTorch.

Two hosts, which are network namespaces, share one GPU. Run it with a Python that has PyTorch and
transformers.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

from gain import OFF, PATIENCE, shape
from lab import Lab, finish

BATCH = (4, 512)


def train(options: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM, GPT2Config

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    dist.init_process_group("nccl")
    with torch.device("cuda"):
        model = (
            AutoModelForCausalLM.from_pretrained(options.model)
            if options.model
            else AutoModelForCausalLM.from_config(GPT2Config())
        )
    model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(1 + dist.get_rank())
    losses, seconds, cores = [], [], []
    for _ in range(options.steps):
        busy, start = time.process_time(), time.perf_counter()
        batch = torch.randint(GPT2Config().vocab_size, BATCH, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        cores.append(2 * (time.process_time() - busy) / seconds[-1])
    # DDP makes its buckets anew in the second step.
    timed = [statistics.median(each[2:]) for each in (seconds, cores)]
    print(json.dumps([*timed, losses]), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="an installed release build")
    parser.add_argument("--model", help="such as openai-community/gpt2; default: random weights")
    parser.add_argument("--gigabits", type=float, default=1)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    if "RANK" in os.environ:
        return train(options)
    program = [sys.executable, __file__, *sys.argv[1:]]
    on_anyccl = [options.prefix.resolve() / "bin/anyccl", "run", "--", *program]
    common = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "HOME": os.environ["HOME"]}
    all_losses = []
    with Lab() as lab:
        shape(lab, 2, options.gigabits)
        for name, command, variables in (
            ("anyccl", on_anyccl, {}),
            ("NCCL", program, {}),
            (OFF, on_anyccl, {"ANYCCL_COMPRESS": "0"}),
        ):
            output = finish(lab.start(command, common | variables), PATIENCE)[0][0]
            seconds, cores, losses = json.loads(output.splitlines()[-1])
            print(
                f"{name:18} {seconds:.3f} s a step, {cores:.1f} cores, losses {losses}", flush=True
            )
            all_losses.append(losses)
    if any(losses != all_losses[0] for losses in all_losses):
        sys.exit("the losses differ")


if __name__ == "__main__":
    main()
