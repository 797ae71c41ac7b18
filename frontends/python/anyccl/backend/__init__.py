"""The torch.distributed backend.

`group` takes PyTorch's calls, `job` turns each into anyccl's calls on flat buffers, a `queue` runs
jobs on one communicator, and `work` is what PyTorch waits on. `pending` finds the earlier work that
a job must follow. What a job puts on the wire never depends on where a rank's tensors are, so ranks
on any devices can meet.
"""
