"""Hugging Face Trainer with `enable`, against one process."""

import anyccl.balance
import pytest
import reference
import torch
from ranks import run
from reference import Pace, gpt2, same_weights, texts, train_alone
from torch import nn


def make_trainer(rank, model, rows, collate=reference.collate, **options):
    from transformers import Trainer, TrainingArguments

    settings = {
        "use_cpu": True,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": reference.EPOCHS,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "seed": 5,
    }
    arguments = TrainingArguments(rank.folder / "out", **settings | options)
    optimizers = reference.optimizer_for(model), None
    return Trainer(model, arguments, collate, rows, rows, optimizers=optimizers)


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def tokens(rank):
    pace, wanted = Pace(rank), train_alone(twin := gpt2(), seed=5)
    options = {
        "save_strategy": "steps",
        "save_steps": 1,
        "include_num_input_tokens_seen": "non_padding",
    }
    options |= {"eval_strategy": "steps", "eval_steps": 20}
    trainer = make_trainer(rank, pace.slow(gpt2()), texts(), **options)
    loop = anyccl.balance.enable(trainer, lengths=reference.lengths())
    trainer.train()
    same_weights(trainer.model, twin)
    assert losses_of(trainer) == pytest.approx(wanted, abs=1e-3)
    assert trainer.state.epoch == reference.EPOCHS
    assert trainer.state.num_input_tokens_seen == reference.EPOCHS * sum(reference.lengths())
    pace.check(loop.balancer)

    # Within an epoch, at its end, and once the shares have moved.
    for step in 5, reference.STEPS_IN_EPOCH, 24:
        trainer = make_trainer(
            rank, pace.slow(gpt2()), texts(), dataloader_num_workers=int(step == 5)
        )
        loop = anyccl.balance.enable(trainer, limit=2 + rank.number, lengths=reference.lengths())
        trainer.train(resume_from_checkpoint=str(rank.folder / f"out/checkpoint-{step}"))
        same_weights(trainer.model, twin)
        assert losses_of(trainer) == pytest.approx(wanted, abs=1e-3)
    pace.check(loop.balancer)


def test_a_mean_over_tokens_trains_and_resumes_as_in_one_process(needs):
    needs("transformers", "accelerate")
    run(tokens, "cpu,cpu")


def stock(rank):
    """One rank has no balancer, and leaves its weights for two to compare with."""
    options = {
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": 6 // rank.size,
    }
    model = Pace(rank).slow(gpt2(is_stock=True)) if rank.size > 1 else gpt2(is_stock=True)
    trainer = make_trainer(rank, model, texts(), **options)
    if rank.size > 1:
        anyccl.balance.enable(trainer)
    trainer.train()
    return model.state_dict()


def saves(rank, path):
    torch.save(stock(rank), path)


def compares(rank, path):
    torch.testing.assert_close(stock(rank), torch.load(path), rtol=0, atol=2e-5)


def test_it_trains_as_trainer_does_in_one_process(needs, tmp_path):
    needs("transformers", "accelerate")
    run(saves, "cpu", tmp_path / "weights", backend=None)
    run(compares, "cpu,cpu", tmp_path / "weights")


class Classifier(nn.Module):
    """Trainer cannot pass it a count, and takes its loss for a mean over samples."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 3)

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.layer(x), labels)}


def samples(rank):
    pace, collate = Pace(rank), torch.utils.data.default_collate
    torch.manual_seed(1)
    rows = [{"x": torch.randn(4), "labels": number % 3} for number in range(reference.SAMPLES)]
    train_alone(twin := Classifier(), rows, collate, seed=5)
    trainer = make_trainer(rank, pace.slow(Classifier()), rows, collate)
    loop = anyccl.balance.enable(trainer)
    trainer.train()
    same_weights(trainer.model, twin)
    pace.check(loop.balancer)

    for row in rows[::3]:
        row["labels"] = -100
    anyccl.balance.enable(trainer := make_trainer(rank, Classifier(), rows, collate))
    with pytest.raises(ValueError, match="not a mean over samples.*count="):
        trainer.train()

    trainer = make_trainer(rank, gpt2(), texts(), train_sampling_strategy="group_by_length")
    anyccl.balance.enable(trainer)
    with pytest.raises(ValueError, match="LengthGroupedSampler.*lengths="):
        trainer.train()


def test_a_mean_over_samples_trains_as_in_one_process_and_others_are_refused(needs):
    needs("transformers", "accelerate")
    run(samples, "cpu,cpu")
