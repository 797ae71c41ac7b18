"""Gives each rank a share of the batch in proportion to its speed.

balancer = anyccl.balance.Balancer(len(dataset), batch=256)
loader = DataLoader(dataset, batch_sampler=balancer.sampler)
for x, y in balancer.steps(loader):
    balancer.backward(loss_function(model(x), y))
    optimizer.step()
    optimizer.zero_grad()
"""

from .balancer import Balancer
from .memory import largest_batch
from .step import Step

__all__ = ["Balancer", "Step", "largest_batch"]
