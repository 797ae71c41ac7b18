"""Balances Lightning's Trainer.

Lightning must count as many batches on every rank, so one of its batches is a whole step. It gets
the step's first micro-batch, and its call for the backward pass runs the others too.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from .loop import Loop, Options


class LightningLoop(Loop):
    def __init__(self, trainer: Any, options: Options) -> None:
        super().__init__(options)
        strategy = trainer.strategy
        if strategy.handles_gradient_accumulation:
            raise ValueError(
                f"enable supports DDP and FSDP, not {type(strategy).__name__}; use a Balancer in "
                "your own loop"
            )
        self._trainer = trainer
        self._accumulation, trainer.accumulate_grad_batches = trainer.accumulate_grad_batches, 1
        self._rest: Iterator[Any] = iter(())
        # Bound methods, so that a launcher that spawns processes can pickle them.
        strategy.process_dataloader, strategy.backward = self._process_dataloader, self._backward

    def _process_dataloader(self, loader: Any) -> Any:
        trainer, strategy = self._trainer, self._trainer.strategy
        loader = type(strategy).process_dataloader(strategy, loader)
        # Lightning also makes the training loader before it trains, to count the steps.
        if trainer.state.fn != "fit" or trainer.validating or trainer.sanity_checking:
            return loader
        module = trainer.lightning_module
        takes_iterator = "dataloader_iter" in inspect.signature(module.training_step).parameters
        if takes_iterator or not module.automatic_optimization:
            raise ValueError(
                "the balancer needs automatic optimization, with a batch for each call"
            )
        self._adopt(loader, trainer.world_size, self._accumulation, seed=None)
        return _Loader(self)

    def _first_micro_batches(self) -> Iterator[Any]:
        trainer = self._trainer
        if not isinstance(trainer.train_dataloader, _Loader):
            raise TypeError("the balancer needs a single training loader")
        # A loader that was made to count the steps is older than the checkpoint's state.
        trainer.fit_loop._load_combined_loader_states()
        self._start(trainer.strategy.model, trainer.optimizers[0], trainer.world_size)
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        for step in self._steps(trainer.current_epoch, done * self._batch):
            if trainer.accumulate_grad_batches != 1:
                raise ValueError("accumulate_grad_batches cannot change once balancing is enabled")
            self._rest = iter(step)
            yield next(self._rest)

    def _backward(self, loss: Tensor, *arguments: Any, **named: Any) -> Tensor:
        strategy = self._trainer.strategy
        backward = type(strategy).backward
        total = backward(strategy, self._weigh(loss), *arguments, **named)
        for batch in self._rest:
            total = total + backward(strategy, self._weigh(self._loss(batch)), *arguments, **named)
        # The passes run inside the optimizer's step, so its own work begins only now.
        assert self.balancer is not None
        self.balancer._time_optimizer()
        return total

    def _loss(self, batch: Any) -> Tensor:
        trainer, module = self._trainer, self._trainer.lightning_module
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        batch = trainer.strategy.batch_to_device(batch)
        # These let `self.log` know the batch's size, and the hook that it is called from.
        trainer._logger_connector.on_batch_start(batch)
        caller, module._current_fx_name = module._current_fx_name, "training_step"
        takes_index = len(inspect.signature(module.training_step).parameters) > 1
        index = [trainer.fit_loop.epoch_loop.batch_idx] if takes_index else []
        try:
            output = trainer.strategy.training_step(batch, *index)
        finally:
            module._current_fx_name = caller
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor):
            raise TypeError("training_step must return a loss for each micro-batch")
        return loss


class _Loader:
    def __init__(self, loop: LightningLoop) -> None:
        self._loop = loop
        self.dataset, self.batch_size = loop._original.dataset, loop._original.batch_size

    def __len__(self) -> int:
        return self._loop._steps_in_epoch

    def __iter__(self) -> Iterator[Any]:
        return self._loop._first_micro_batches()

    def state_dict(self) -> dict[str, Any]:
        return self._loop._state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loop._load(state)
