"""Lightning's Trainer with `enable`, against one process."""

import anyccl.balance
import pytest
import reference
import torch
from ranks import run
from reference import Pace, gpt2, same_weights, texts, train_alone
from torch.utils.data import DataLoader


def train(rank, pace, resume=None, syncs=False, shards=False, **options):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = pace.slow(gpt2())

        def configure_model(self):
            for module in [*self.model.transformer.h, self.model] if shards else ():
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, _index):
            loss = self.model(**batch).loss
            self.log("loss", loss, sync_dist=syncs)
            return {"loss": loss}

        def validation_step(self, batch):
            self.log("validation", self.model(**batch).loss, sync_dist=True)

        def configure_optimizers(self):
            steps = reference.EPOCHS * reference.STEPS_IN_EPOCH
            assert self.trainer.estimated_stepping_batches == steps
            optimizer = reference.optimizer_for(self)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, reference.decay)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    saving = [
        ModelCheckpoint(rank.folder, "{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint(rank.folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
    ]
    is_first = not (resume or syncs or shards)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=ModelParallelStrategy(2, 1) if shards else "ddp",
        plugins=[TorchElasticEnvironment()],
        max_epochs=reference.EPOCHS,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=saving if is_first else [],
        enable_checkpointing=is_first,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loop = anyccl.balance.enable(trainer, **options)
    loader = DataLoader(texts(), 3, shuffle=True, collate_fn=reference.collate)
    validation = DataLoader(texts()[:8], 4, collate_fn=reference.collate)
    checkpoint = resume and rank.folder / f"{resume}.ckpt"
    trainer.fit(module := Module(), loader, validation, ckpt_path=checkpoint)
    assert trainer.global_step == reference.EPOCHS * reference.STEPS_IN_EPOCH
    return module, loop.balancer


def trains(rank):
    pace, options = Pace(rank), {"count": reference.labels_in, "lengths": reference.lengths()}
    train_alone(twin := gpt2())
    for resume in None, "step=5", f"step={reference.STEPS_IN_EPOCH}", "epoch=0", "step=24":
        module, balancer = train(rank, pace, resume, **options)
        same_weights(module, twin)
        pace.check(balancer)
    same_weights(train(rank, pace, syncs=True, lockstep=True, **options)[0], twin)


def test_it_trains_and_resumes_as_in_one_process(needs):
    needs("transformers", "lightning")
    run(trains, "cpu,cpu")


def sharded(rank):
    train_alone(twin := gpt2())
    module, balancer = train(rank, Pace(rank), shards=True, count=reference.labels_in)
    same_weights(module, twin)
    assert balancer.state_dict()["shares"] == [9, 3]


def test_it_trains_under_fsdp2_as_in_one_process(needs):
    needs("transformers", "lightning")
    run(sharded, "cpu,cpu")


def refuses(rank):
    pace = Pace(rank)
    with pytest.raises(ValueError, match="count="):
        train(rank, pace)
    with pytest.raises(RuntimeError, match="lockstep=True"):
        train(rank, pace, syncs=True, count=reference.labels_in)


def test_an_uncounted_loss_and_a_log_that_communicates_are_refused(needs):
    needs("transformers", "lightning")
    run(refuses, "cpu,cpu")
