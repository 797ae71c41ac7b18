"""Trains a small language model under DeepSpeed ZeRO, with each rank's share set by its speed.

    torchrun --nproc-per-node 2 examples/balanced_deepspeed.py --stage 3 --delay 0.005

`--delay` holds the last rank up for each of its samples. The balancer is not told of it. The text is
the part of Python's manual that comes with Python (`pydoc_data`), which is the Python Software
Foundation's, under the PSF License.
"""

import argparse
import itertools
import time
from pydoc_data.topics import topics

import deepspeed
import torch
import torch.distributed as dist
from anyccl.balance import Balancer
from ddp_gpt2 import Gpt2

CONTEXT = 32


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stage", type=int, choices=range(4), default=3, help="of ZeRO")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=48, help="over all ranks")
    parser.add_argument("--limit", type=int, default=16, help="the most samples in a micro-batch")
    parser.add_argument("--delay", type=float, default=0, help="in seconds")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    dist.init_process_group("anyccl")
    # On CPUs, DeepSpeed would compile an all-reduce of its own, which training does not use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    rows = text.unfold(0, CONTEXT + 1, CONTEXT)
    torch.manual_seed(0)
    model = Gpt2(layers=2, heads=2, width=32, context=CONTEXT)
    config = {
        "zero_optimization": {"stage": options.stage},
        "gradient_clipping": 1.0,
        # The balancer chooses the micro-batches, and tells the engine which is a step's last.
        "gradient_accumulation_steps": 1,
        "train_micro_batch_size_per_gpu": options.limit,
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    balancer = Balancer(
        len(rows), options.batch, limit=options.limit, accumulate=True, model=engine
    )
    delay = options.delay if dist.get_rank() == dist.get_world_size() - 1 else 0

    epochs = itertools.chain.from_iterable(itertools.repeat(balancer))
    for number, step in zip(range(options.steps), epochs, strict=False):
        total = torch.zeros((), device=engine.device)
        for own in step:
            time.sleep(delay * len(own))
            loss = balancer.weigh(engine(rows[own].to(engine.device)), over="samples")
            engine.backward(loss)
            engine.step()
            total += loss.detach()
        dist.all_reduce(total, dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"step {number}: loss {total:.6f}, shares {balancer.shares}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
