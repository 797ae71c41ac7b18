"""Balances Hugging Face's Trainer.

Trainer takes `gradient_accumulation_steps` turns for each step, on every rank, and its epochs, logs
and checkpoints count on that. So it keeps its turns: all but a step's last are empty, and the last
runs as many micro-batches as this rank has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..step import Step
from .accelerate import check_distribution
from .loop import Loop, Options

# The entry in `trainer_state.json`.
_SAVED_AS = "anyccl.balance"


class _Turn(dict):
    """What Trainer takes for a batch. It has only what Trainer counts tokens and operations from."""

    step: Step | None = None


class TrainerLoop(Loop):
    def __init__(self, trainer: Any, options: Options) -> None:
        super().__init__(options)
        check_distribution(trainer.accelerator)
        if trainer.args.n_gpu > 1 or trainer.get_tp_size() > 1:
            raise ValueError("under Trainer, the balancer needs one whole replica in each process")
        if trainer.args.auto_find_batch_size:
            raise ValueError("auto_find_batch_size would change the batch; pass limit= instead")
        self._trainer = trainer
        self._make_loader, self._run = trainer.get_train_dataloader, trainer.training_step
        trainer.get_train_dataloader = self._get_train_dataloader
        trainer.get_resumed_dataloader = lambda _, turns: _Loader(self, turns)
        trainer.training_step = self._training_step

    def _get_train_dataloader(self) -> "_Loader":
        trainer, args = self._trainer, self._trainer.args
        # Or accelerate would shard it evenly.
        with _replaced(trainer.accelerator, "prepare_data_loader", lambda loader, **_: loader):
            loader = self._make_loader()
        seed = args.seed if args.data_seed is None else args.data_seed
        self._adopt(loader, args.world_size, args.gradient_accumulation_steps, seed)
        return _Loader(self, 0)

    def _turns(self, epoch: int, skipped: int) -> Iterator[_Turn]:
        trainer, turns = self._trainer, self._trainer.args.gradient_accumulation_steps
        if self._has_new_loader:
            self._load(trainer.state.stateful_callbacks.get(_SAVED_AS))
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        self._start(trainer.model_wrapped, optimizer, trainer.args.world_size)
        has_count = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        count = self._count if has_count else None
        for step in self._steps(epoch, skipped // turns * self._batch, count):
            counted = getattr(trainer.model, "main_input_name", "input_ids"), "attention_mask"
            last = _Turn()
            for name in counted:
                if all(isinstance(each.get(name), Tensor) for each in step.items):
                    pairs = zip(step.items, step.sizes, strict=True)
                    last[name] = torch.cat([each[name][:size].flatten() for each, size in pairs])
            last.step = step
            yield from [_Turn({name: each[:0] for name, each in last.items()})] * (turns - 1)
            yield last

    def _count(self, inputs: Any) -> float:
        count = self._items_in(inputs)
        if count is None:
            raise ValueError(
                "the batch has no labels, so Trainer cannot tell what the loss is a mean over. Pass "
                'count= to enable: a function of a batch, or "samples"'
            )
        return float(count)

    def _items_in(self, inputs: Any) -> Any:
        """Trainer's own count, of just this micro-batch."""
        with _replaced(self._trainer.args, "average_tokens_across_devices", False):
            return self._trainer._get_num_items_in_batch([inputs], torch.device("cpu"))

    def _training_step(self, model: nn.Module, turn: Any, *_: Any) -> Tensor:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        if not isinstance(turn, _Turn):
            raise TypeError(
                "Trainer has gone round the balancer's loader. To resume within an epoch, it needs "
                "a release of transformers that has Trainer.get_resumed_dataloader"
            )
        total = torch.zeros((), device=trainer.args.device)
        if turn.step is None:
            return total
        plain_backward, losses = accelerator.backward, []

        def backward(loss: Tensor, **options: Any) -> None:
            weighted = self._weigh(loss)
            losses.append(weighted.detach())
            plain_backward(weighted * accelerator.gradient_accumulation_steps, **options)

        # With these, each loss is the plain mean of its micro-batch.
        with (
            _replaced(trainer.args, "average_tokens_across_devices", False),
            _replaced(trainer, "current_gradient_accumulation_steps", 1),
            _replaced(accelerator, "backward", backward),
        ):
            for inputs in turn.step:
                items = self._items_in(inputs)
                if items is not None:
                    items = torch.as_tensor(items).clamp(min=1).to(total.device)
                self._run(model, inputs, items)
        trainer.state.stateful_callbacks[_SAVED_AS] = self._state()
        return sum(losses, total)


class _Loader:
    def __init__(self, loop: TrainerLoop, skipped: int) -> None:
        self._loop, self._skipped, self._epoch = loop, skipped, 0
        self.dataset = loop._original.dataset

    def __len__(self) -> int:
        return self._loop._steps_in_epoch * self._loop._trainer.args.gradient_accumulation_steps

    def __iter__(self) -> Iterator[_Turn]:
        return self._loop._turns(self._epoch, self._skipped)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    was_own, before = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)
