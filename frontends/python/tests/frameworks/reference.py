"""A tiny GPT-2, its data, and what one process makes of them with no framework and no balancer."""

import os
import sys

import torch
from ranks import succeed
from test_balance import gather, pretend_time
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

# A batch of 12 is two ranks' two micro-batches of 3. An epoch's last has a single sample.
SAMPLES, BATCH, STEPS_IN_EPOCH, EPOCHS, RATE = 145, 12, 13, 2, 0.1


def gpt2(is_stock=False):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    shape = {"vocab_size": 17, "n_positions": 24, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = GPT2LMHeadModel(GPT2Config(**shape, **dropout, bos_token_id=0, eos_token_id=0))
    # Without it, Trainer's divisor counts each row's first label too, which is never predicted.
    model.loss_type = None if is_stock else "ForCausalLM"
    return model


def texts():
    """Of unequal lengths, each with a prompt whose labels are ignored. Some are all prompt."""
    generator, rows = torch.Generator().manual_seed(1), []
    for length in torch.randint(3, 24, (SAMPLES,), generator=generator).tolist():
        tokens = torch.randint(17, (length,), generator=generator)
        prompt = torch.arange(length) < torch.randint(6, (), generator=generator)
        rows.append({"input_ids": tokens, "labels": tokens.masked_fill(prompt, -100)})
    return rows


def lengths():
    return [len(row["input_ids"]) for row in texts()]


def collate(rows):
    tokens = pad_sequence([row["input_ids"] for row in rows], True, -1)
    labels = pad_sequence([row["labels"] for row in rows], True, -100)
    return {"input_ids": tokens.clamp(min=0), "attention_mask": tokens >= 0, "labels": labels}


def labels_in(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), RATE, momentum=0.5)


def train_alone(model, rows=None, collate_fn=collate, seed=0):
    """Gives each step's loss. The gradient is clipped, and the rate falls to zero in a line."""
    rows, optimizer, losses = rows or texts(), optimizer_for(model), []
    sampler = DistributedSampler(rows, 1, 0, seed=seed)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for batch in DataLoader(rows, BATCH, sampler=sampler, collate_fn=collate_fn):
            optimizer.param_groups[0]["lr"] = RATE * decay(len(losses))
            (loss := model(**batch)["loss"]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses


def decay(step):
    return 1 - step / (EPOCHS * STEPS_IN_EPOCH)


def same_weights(model, twin):
    for found, wanted in zip(model.parameters(), twin.parameters(), strict=True):
        whole = found.full_tensor() if hasattr(found, "full_tensor") else found
        torch.testing.assert_close(whole, wanted, rtol=0, atol=2e-5)


def torchrun(*command):
    """On two ranks, which meet at a free port."""
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2
    return succeed(*launcher, *meeting.split(), *command, timeout=600)


class Pace:
    """Makes rank 1 seem three times as slow as rank 0, and counts the tokens that a rank trains on."""

    def __init__(self, rank):
        self._cost, self._spend = 1 + 2 * rank.number, pretend_time()
        self._tokens = 0
        place = {"RANK": rank.number, "LOCAL_RANK": rank.number, "WORLD_SIZE": rank.size}
        # As a launcher would. The process group exists already, so nothing uses the address.
        place |= {"LOCAL_WORLD_SIZE": rank.size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
        os.environ.update({name: str(value) for name, value in place.items()})

    def slow(self, model):
        def hook(module, _, named):
            if module.training:
                tokens = next(iter(named.values())).numel()
                self._tokens += tokens
                self._spend(tokens * self._cost)

        model.register_forward_pre_hook(hook, with_kwargs=True)
        return model

    def check(self, balancer):
        fast, slow = balancer.state_dict()["shares"]
        assert fast / slow == 3
        fast, slow = gather(self._tokens)
        assert fast > 1.2 * slow
        assert not balancer._dealer.in_lockstep
