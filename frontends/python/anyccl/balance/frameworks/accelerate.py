"""Balances a loop that is written with accelerate.

The program's loop turns once for each micro-batch, and `sync_gradients` marks a step's last. The
prepared optimizer and scheduler act only then.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..step import Step
from .loop import Loop, Options


def check_distribution(accelerator: Any) -> None:
    kind, parallelism = accelerator.distributed_type.value, accelerator.parallelism_config
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise ValueError(f"enable supports DDP and FSDP, not {kind}; use a Balancer in your loop")
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        raise ValueError("enable supports only data parallelism; use a Balancer in your loop")


class AccelerateLoop(Loop):
    def __init__(self, accelerator: Any, loader: DataLoader, options: Options) -> None:
        super().__init__(options)
        check_distribution(accelerator)
        if getattr(loader, "_is_accelerate_prepared", False):
            raise ValueError("call enable before accelerator.prepare, which has sharded the loader")
        ranks, seed = accelerator.num_processes, accelerator.dataloader_config.data_seed
        self._accumulation = accelerator.gradient_accumulation_steps
        self._adopt(loader, 1 if accelerator.split_batches else ranks, self._accumulation, seed)
        if accelerator.split_batches and options.limit is None:
            options.limit = -(-self._batch // (ranks * self._accumulation))
        self._accelerator, self._prepared = accelerator, _Loader(self)
        self._step: Step | None = None
        self._is_in_accumulate = False
        # Whether a state has been loaded, and nothing has trained since.
        self._is_resumed = False
        self._epoch: int | None = None
        # The accelerator's own list has the models as they were before DDP wrapped them.
        self._wrapped: list[nn.Module] = []
        names = "prepare_model", "prepare_data_loader", "backward", "skip_first_batches", "_do_sync"
        self._plain = {name: getattr(accelerator, name) for name in names}
        accelerator.prepare_model = self._prepare_model
        accelerator.prepare_data_loader = self._prepare_data_loader
        accelerator.backward = self._backward
        accelerator.skip_first_batches = self._skip_first_batches
        accelerator._do_sync = self._enter_accumulate

    def _prepare_model(self, *arguments: Any, **named: Any) -> nn.Module:
        self._wrapped.append(self._plain["prepare_model"](*arguments, **named))
        return self._wrapped[-1]

    def _prepare_data_loader(self, loader: Any, device_placement: Any = None, **named: Any) -> Any:
        accelerator = self._accelerator
        if loader is not self._original:
            return self._plain["prepare_data_loader"](loader, device_placement, **named)
        self._moves = accelerator.device_placement if device_placement is None else device_placement
        # So that `save_state` and `load_state` include it.
        accelerator._dataloaders.append(self._prepared)
        return self._prepared

    def _micro_batches(self) -> Iterator[Any]:
        from accelerate.utils import send_to_device

        accelerator = self._accelerator
        if accelerator.gradient_accumulation_steps != self._accumulation:
            raise ValueError("set gradient_accumulation_steps before enable, and leave it as it is")
        optimizer = next((each.optimizer for each in accelerator._optimizers), None)
        models = nn.ModuleList([*accelerator._models, *self._wrapped])
        self._start(models, optimizer, accelerator.num_processes)
        try:
            for step in self._steps(*self._place()):
                for batch in step:
                    self._step, self._is_in_accumulate = step, False
                    if self._moves:
                        batch = send_to_device(batch, accelerator.device, accelerator.non_blocking)
                    yield batch
        finally:
            self._step = None

    def _place(self) -> tuple[int, int]:
        """Where a new loop over the loader begins. Only a loaded state is within an epoch."""
        state, chosen, self._epoch = self._state(), self._epoch, None
        epoch, position = state["epoch"], state["position"]
        if position and not self._is_resumed:
            epoch, position = epoch + 1, 0
        return (epoch, position) if chosen in (None, epoch) else (chosen, 0)

    def _enter_accumulate(self) -> None:
        if self._step is None:
            self._plain["_do_sync"]()
            return
        self._is_in_accumulate = True
        self._accelerator.sync_gradients = self._step.is_last

    def _backward(self, loss: Tensor, **named: Any) -> None:
        if self._step is not None:
            if not self._is_in_accumulate:
                raise RuntimeError(
                    "a step may have several micro-batches, so put the loop's body in "
                    "`with accelerator.accumulate(model):`"
                )
            self._is_resumed = False
            # accelerate divides by it.
            loss = self._weigh(loss) * self._accumulation
        self._plain["backward"](loss, **named)

    def _skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if dataloader is not self._prepared:
            return self._plain["skip_first_batches"](dataloader, num_batches)
        if num_batches and not self._is_resumed:
            raise ValueError(
                "the ranks have different numbers of batches, so only load_state can skip some, "
                "from a checkpoint that was saved with balancing"
            )
        # The state of an epoch's end is that of the next one's start.
        is_over = num_batches and self._state()["position"] == 0
        return [] if is_over else dataloader


class _Loader:
    use_stateful_dataloader = True

    def __init__(self, loop: AccelerateLoop) -> None:
        self._loop = loop
        self.dataset, self.batch_size = loop._original.dataset, loop._original.batch_size

    def __len__(self) -> int:
        """As if the split were even, so that a program derives the right number of steps from it."""
        return self._loop._steps_in_epoch * self._loop._accumulation

    def __iter__(self) -> Iterator[Any]:
        return self._loop._micro_batches()

    def set_epoch(self, epoch: int) -> None:
        self._loop._epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        return self._loop._state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loop._load(state)
        self._loop._is_resumed = True
