"""Training that goes on when ranks are lost, and takes new ones.

`losses` tells which ranks are gone. `regroup` has the others agree on a new group, which `world`
makes PyTorch's default, with a `store` that needs no server. `admission` lets new processes in.
`replicas` runs a training function over all of that, and goes back to a `snapshot` of its state.
"""

from .replicas import Replicas
from .world import lost_ranks, shrink

__all__ = ["Replicas", "lost_ranks", "shrink"]
