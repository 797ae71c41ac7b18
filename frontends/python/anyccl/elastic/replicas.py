"""Runs a training function again whenever the job's ranks change."""

import gc
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import _native
from ..backend.watchdog import Watchdog
from ..errors import ArgumentError, Error, RemoteError
from . import admission, losses, world
from .admission import Admission
from .snapshot import Snapshot, maximum

T = TypeVar("T")


class _JoinersWait(BaseException):
    """Ends the training function, past its `except Exception`."""


class Replicas:
    """The state that all ranks of a data-parallel job share, and that outlives any of them."""

    lost: list[int]
    """The ranks that were lost since the training function last began, by their numbers then."""

    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        store: dist.Store | None = None,
        min_ranks: int = 1,
        snapshot_device: torch.device | str | None = None,
    ) -> None:
        """Each value of `state` is a dict, or has `state_dict` and `load_state_dict`. One that uses
        the default group, as a balancer does, has a `regroup` that is called before it is loaded.

        New ranks find the job through `store`; without one it takes none. The job fails when fewer
        than `min_ranks` are left. Commits are kept on `snapshot_device`, or else beside the state.
        """
        if store is not None:
            admission.check_key()
        self.lost = []
        self._snapshot = Snapshot(state, snapshot_device)
        self._store, self._min_ranks = store, min_ranks
        self._admission: Admission | None = None
        self._watchdog: Watchdog | None = None
        # The numbers that the present ranks had when the function last began. New ranks have none.
        self._numbers: list[int] = []

    @property
    def commits(self) -> int:
        """How many commits the state includes."""
        return max(self._snapshot.commits, 0)

    def run(self, train: Callable[[], T], *, join: bool = False, timeout: float = 600) -> T:
        """Calls `train` until it returns. Each time, all ranks start with the newest commit.

        With `join`, this process has no default group, and waits up to `timeout` seconds to become
        a rank of the running job. A rank whose own code raises leaves, and the others go on.
        """
        if self._watchdog is not None:
            raise ArgumentError("the training function cannot call run")
        if join:
            self._join(timeout)
        else:
            world.default_group()
            self._snapshot.take(self.commits)
        self.lost = []
        self._numbers = [] if join else list(range(dist.get_world_size()))
        try:
            return self._run(train)
        finally:
            if self._admission is not None:
                self._admission.close()
                self._admission = None

    def commit(self) -> None:
        """Makes the present state the one to go back to. All ranks call it, between two steps.

        It raises if the step has failed, and also to let new ranks in. `run` catches both.
        """
        if self._watchdog is None:
            raise ArgumentError("only the training function of run can commit")
        has_joiners = self._agree(self._admission is not None and self._admission.has_joiners())
        self._snapshot.take(self._snapshot.commits + 1)
        if has_joiners:
            raise _JoinersWait

    def _join(self, timeout: float) -> None:
        if self._store is None or dist.is_initialized():
            raise ArgumentError(
                "to join, give Replicas a store, and do not call init_process_group"
            )
        world.check_settings()
        # A process that comes back has a state that the job may never have agreed on.
        self._snapshot.commits = -1
        world.install(admission.join(self._store, timeout))

    def _run(self, train: Callable[[], T]) -> T:
        while True:
            if (size := dist.get_world_size()) < self._min_ranks:
                raise RemoteError(f"the job has {size} ranks, but min_ranks is {self._min_ranks}")
            results: list[T] = []
            has_joiners = False
            try:
                self._attempt(train, results)
                return results[0]
            except _JoinersWait:
                has_joiners = True
            except Exception:
                if not world.lost_ranks():
                    # A failure of the group, such as a timeout, is no more this rank's than another's.
                    if not any(group.failure() for group in world.groups()):
                        world.resign()
                    raise
            except BaseException:
                world.resign()
                raise
            try:
                self._note(self._grow() if has_joiners else world.shrink())
            except Error as error:
                if not results:
                    raise
                # The others may have seen all ranks finish, and left.
                _native.warn(f"this rank has finished, but its group is gone: {error}")
                return results[0]
            # The old DistributedDataParallel has its hooks on the parameters until it is freed.
            gc.collect()

    def _attempt(self, train: Callable[[], T], results: list[T]) -> None:
        group = world.default_group()
        if self._store is not None and self._admission is None and group.rank == 0:
            self._admission = Admission(self._store)
        self._watchdog = watchdog = Watchdog(world.groups, lambda: bool(losses.known(group)))
        try:
            self._snapshot.restore()
            self._numbers = list(range(len(group.ranks)))
            try:
                result = train()
            finally:
                self.lost = []
            group.await_calls()
            if watchdog.failure is not None:
                raise watchdog.failure
            results.append(result)
            # A rank that has not finished may yet need this one's state.
            self._agree(False)
        finally:
            watchdog.stop()
            self._watchdog = None

    def _agree(self, flag: bool) -> bool:
        """Whether any rank's is set. It returns only if nothing has failed on this rank."""
        assert self._watchdog is not None
        is_any = maximum(flag, self._snapshot.model_device())
        if self._watchdog.failure is not None:
            raise self._watchdog.failure
        return bool(is_any)

    def _grow(self) -> list[int]:
        joiners = self._admission.take() if self._admission is not None else []
        try:
            return world.grow(joiners)
        finally:
            for joiner in joiners:
                admission.dismiss(joiner)

    def _note(self, lost: list[int]) -> None:
        numbers = self._numbers
        self.lost = sorted(self.lost + [numbers[rank] for rank in lost if rank < len(numbers)])
        self._numbers = [number for rank, number in enumerate(numbers) if rank not in lost]
        if dist.get_rank() == 0:
            cause = f", without its former ranks {lost}" if lost else ""
            size = dist.get_world_size()
            _native.warn(f"the job goes on with {size} rank{'s' if size > 1 else ''}{cause}")
