"""A loop of accelerate's with `enable`, against one process."""

import contextlib

import anyccl.balance
import pytest
import reference
import torch
from ranks import run
from reference import Pace, gpt2, same_weights, texts, train_alone
from torch.utils.data import DataLoader


def train(rank, pace, resume=None, mistake=None, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = reference.optimizer_for(model := pace.slow(gpt2()))
    # A prepared scheduler takes a step for each rank.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: reference.decay(n // 2))
    loader = DataLoader(texts(), 3, shuffle=True, collate_fn=reference.collate)
    other = DataLoader(range(8), 2)
    loop = anyccl.balance.enable(accelerator, loader, count=reference.labels_in, **options)
    model, optimizer, scheduler, loader, other = accelerator.prepare(
        model, optimizer, scheduler, loader, other
    )
    assert len(list(other)) == 2
    steps = resume or 0
    if resume:
        accelerator.load_state(rank.folder / f"step-{resume}")
    # A look at a batch changes nothing.
    assert len(next(iter(loader))["labels"]) <= 3
    first, skipped = divmod(2 * steps, len(loader))
    for epoch in range(first, reference.EPOCHS):
        is_resumed = resume and epoch == first
        for batch in accelerator.skip_first_batches(loader, skipped) if is_resumed else loader:
            is_bare = mistake == "no accumulate"
            with contextlib.nullcontext() if is_bare else accelerator.accumulate(model):
                if mistake == "early zero_grad":
                    optimizer.zero_grad()
                accelerator.backward(loss := model(**batch).loss)
                if mistake == "gather" or options.get("lockstep"):
                    assert len(accelerator.gather(loss.detach())) == 2
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                steps += 1
                if not (resume or options.get("lockstep")):
                    accelerator.save_state(rank.folder / f"step-{steps}")
    accelerator.wait_for_everyone()
    assert steps == reference.EPOCHS * reference.STEPS_IN_EPOCH
    return model, loop.balancer


def trains(rank):
    pace = Pace(rank)
    train_alone(twin := gpt2())
    for resume in None, 5, reference.STEPS_IN_EPOCH, 24:
        model, balancer = train(rank, pace, resume, lengths=reference.lengths())
        same_weights(model, twin)
        pace.check(balancer)
    same_weights(train(rank, pace, lockstep=True)[0], twin)


def test_it_trains_and_resumes_as_in_one_process(needs):
    needs("transformers", "accelerate")
    run(trains, "cpu,cpu")


def refuses(rank):
    pace = Pace(rank)
    for mistake, advice in [
        ("no accumulate", r"accelerator.accumulate\(model\)"),
        ("early zero_grad", "zeroed, clipped"),
        ("gather", "lockstep=True"),
    ]:
        with pytest.raises(RuntimeError, match=advice):
            train(rank, pace, mistake=mistake)


def test_a_loop_that_micro_batches_would_break_is_refused(needs):
    needs("transformers", "accelerate")
    run(refuses, "cpu,cpu")
