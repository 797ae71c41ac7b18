"""The torch.distributed backend.

PyTorch's own process group passes its calls through the dispatcher to a `backend`. `patches` and
`kernels` make up for what PyTorch does not pass to a backend that is written in Python. A `job`
turns a call into anyccl's calls on flat buffers, a `queue` runs jobs on one communicator, a `group`
has the queues, and `work` is what PyTorch waits on. `pending` finds the earlier work that a job must
follow. `messages` and `matching` pair sends with receives, for which ranks write to each other's
`mailbox`. What a job puts on the wire never depends on where a rank's tensors are, so ranks on any
devices can meet.
"""
