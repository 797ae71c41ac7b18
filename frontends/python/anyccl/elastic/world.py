"""Finds the lost ranks of PyTorch's process groups, and replaces the default group."""

import atexit
import contextlib
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d

from .. import _native
from .._native import Handle
from ..backend.group import Group
from ..backend.lookup import backends_of
from ..errors import ArgumentError, Error, Unsupported
from . import losses, regroup


def lost_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """The ranks that have died, gone silent or ended with an exception, by their numbers in `group`.

    Call it after any exception, of whatever type. If it is empty, that had another cause. It needs
    no other rank, and after a failure waits up to 3 s for news of a loss.
    """
    own = _anyccl_group(group)
    try:
        own.check_members()
        has_failed = any(each.failure() for each in groups())
    except Error:
        has_failed = True
    return losses.await_more(own, []) if has_failed else losses.known(own)


def shrink() -> list[int]:
    """Replaces the default group with one of the ranks that are left, all of which call it.

    They keep their order, and all other groups are destroyed. It returns the old numbers of the
    ranks that were lost, also while it ran.
    """
    old = default_group()
    _abort_groups(but=dist.group.WORLD)
    return install(regroup.shrink(old))


def grow(joiners: Sequence[Handle]) -> list[int]:
    """Like `shrink`, with the new ranks that rank 0 passes."""
    old = default_group()
    _abort_groups(but=dist.group.WORLD)
    return install(regroup.grow(old, joiners))


def install(regrouped: regroup.Regrouped) -> list[int]:
    """Makes it the default group, and returns the ranks that were lost."""
    group, store, lost = regrouped
    device, hook = None, None
    if (old := dist.group.WORLD) is not None:
        device, hook = old.bound_device_id, sys.excepthook
        _abort_groups()
        dist.destroy_process_group()
    dist.init_process_group(
        "anyccl",
        store=store,
        rank=group.rank,
        world_size=len(group.ranks),
        timeout=timedelta(seconds=group.timeout),
        pg_options=group,
        device_id=device,
    )
    # PyTorch would add one more rank's number to each line of a traceback.
    sys.excepthook = hook or sys.excepthook
    return lost


def default_group() -> Group:
    """It raises unless the group can be replaced."""
    group = _anyccl_group(None, alone=True)
    check_settings()
    return group


def check_settings() -> None:
    if _native.setting("ANYCCL_COMM_ID"):
        raise Unsupported(
            "ANYCCL_COMM_ID and NCCL_COMM_ID have every new group meet at one host, which may be "
            "lost; unset them"
        )


def groups() -> list[Group]:
    """Those of all of PyTorch's process groups."""
    return [backend.group for each in _process_groups() for backend in backends_of(each)]


def resign() -> None:
    """Leaves the job, which may go on without this rank."""
    for group in groups():
        losses.resign(group)
    _abort_groups()


def _anyccl_group(group: dist.ProcessGroup | None, alone: bool = False) -> Group:
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError("this rank is not in the group, or has not called init_process_group")
    if not (backends := backends_of(group, alone)):
        raise Unsupported(f'the backend must be "anyccl", not "{dist.get_backend(group)}"')
    return backends[0].group


def _process_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def _abort_groups(but: dist.ProcessGroup | None = None) -> None:
    others = [each for each in _process_groups() if each is not but]
    # All streams first, since freeing one group's GPU memory waits for the others' work.
    for group in groups():
        group.release_streams()
    for each in others:
        with contextlib.suppress(Error):
            each.abort()


@atexit.register
def _resign_if_failing() -> None:
    """It runs before the groups are aborted. A failure of theirs is every rank's, and no loss."""
    if _native.is_failing() and not any(group.failure() for group in groups()):
        for group in groups():
            losses.resign(group)
