"""A rank that trains under the framework that the argument names, started as torchrun would."""

import os
import sys

import torch
import torch.distributed as dist
from rank import FOLDER, RANK, REHEARSAL, SIZE, expect, run_checks, shared_port
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader
from torch_rank import DEVICE, digest

STEPS, BATCH, WIDTH = 8, 4, 256


def trainer() -> str:
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = GPT2Config(vocab_size=512, n_positions=32, n_embd=WIDTH, n_layer=2, n_head=2)
    config._attn_implementation = "eager"
    model = GPT2LMHeadModel(config)
    texts = torch.randint(16, (STEPS * BATCH * SIZE, 32))
    samples = [{"input_ids": text, "labels": text} for text in texts]
    arguments = TrainingArguments(
        FOLDER / "trainer",
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=REHEARSAL,
        ddp_backend="gloo" if REHEARSAL else "nccl",
    )
    trainer = Trainer(model, arguments, train_dataset=samples, eval_dataset=samples[:11])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return _summary([*losses, trainer.evaluate()["eval_loss"]], list(model.parameters()))


def accelerate() -> str:
    from accelerate import Accelerator, DataLoaderConfiguration

    # Rank 0 reads each batch and broadcasts it.
    loading = DataLoaderConfiguration(dispatch_batches=True)
    accelerator, model = Accelerator(cpu=REHEARSAL, dataloader_config=loading), _model()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    model, optimizer, batches = accelerator.prepare(model, optimizer, _batches())
    losses = []
    for batch in batches:
        loss = _loss(model, batch)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach()).mean().item())
    accelerator.wait_for_everyone()
    return _summary(losses, list(model.parameters()))


def lightning() -> str:
    from lightning import LightningModule, Trainer

    losses = []

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = _model()

        def training_step(self, batch: Tensor) -> Tensor:
            loss = _loss(self.model, batch)
            self.log("loss", loss, sync_dist=True)
            losses.append(self.all_gather(loss.detach()).mean().item())
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 0.5)

    # Lightning gives each rank of a host its own GPU, so each rank poses as a host.
    os.environ.update(LOCAL_RANK="0", NODE_RANK=str(RANK))
    trainer = Trainer(
        accelerator=DEVICE.type,
        devices=1 if REHEARSAL else [DEVICE.index],
        num_nodes=SIZE,
        strategy="ddp",
        max_epochs=1,
        barebones=True,
    )
    module = Module()
    trainer.fit(module, _batches())
    return _summary(losses, list(module.parameters()))


def deepspeed() -> str:
    """ZeRO-3, in bfloat16."""
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    deepspeed.init_distributed("gloo" if REHEARSAL else "nccl")
    model = _model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    losses = []
    for batch in list(_batches())[RANK::SIZE]:
        loss = _loss(engine, batch.to(DEVICE, torch.bfloat16))
        engine.backward(loss)
        engine.step()
        mean = loss.detach().float() / SIZE
        dist.all_reduce(mean)
        losses.append(mean.item())
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return _summary(losses, list(model.parameters()))


def _model() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.Tanh(), nn.Linear(4 * WIDTH, WIDTH))


def _batches() -> DataLoader:
    return DataLoader(torch.randn(STEPS * BATCH * SIZE, WIDTH), BATCH)


def _loss(model: nn.Module, batch: Tensor) -> Tensor:
    """The output is to be all ones."""
    return mse_loss(model(batch + 1), torch.ones_like(batch))


def _summary(losses: list[float], parameters: list[Tensor]) -> str:
    expect(dist.get_world_size() == SIZE, "the ranks did not form one group")
    expect(len(losses) >= STEPS and losses[-1] < 0.9 * losses[0], f"the losses are {losses}")
    bits = digest([torch.tensor(losses, dtype=torch.float64), *parameters])
    return f"loss {losses[0]:.6f} to {losses[-1]:.6f}, {bits}"


os.environ.update(
    RANK=str(RANK),
    WORLD_SIZE=str(SIZE),
    LOCAL_RANK=str(DEVICE.index or 0),
    MASTER_ADDR="127.0.0.1",
    MASTER_PORT=str(shared_port()),
    CUBLAS_WORKSPACE_CONFIG=":4096:8",
    HF_HUB_OFFLINE="1",
)
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
FRAMEWORKS = {each.__name__: each for each in (trainer, accelerate, lightning, deepspeed)}
run_checks({"training": FRAMEWORKS[sys.argv[1]]})
dist.destroy_process_group()
