"""Gives each rank a share of the batch in proportion to its speed.

balancer = anyccl.balance.Balancer(len(dataset), batch=256)
loader = DataLoader(dataset, batch_sampler=balancer.sampler)
for x, y in balancer.steps(loader):
    balancer.backward(loss_function(model(x), y))
    optimizer.step()
    optimizer.zero_grad()

Under Hugging Face Trainer, accelerate or Lightning, `enable` does the same.
"""

from .balancer import Balancer
from .frameworks import enable
from .memory import largest_batch
from .pipeline import Stages, propose_stages
from .step import Step

__all__ = ["Balancer", "Stages", "Step", "enable", "largest_batch", "propose_stages"]
