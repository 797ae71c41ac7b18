"""A rank's PyTorch side: its device, its process group, and data that any rank can recompute."""

import hashlib

import torch
import torch.distributed as dist
from rank import FOLDER, RANK, REHEARSAL, SIZE, Skip, expect
from torch import Tensor

DEVICE = torch.device("cpu")
if not REHEARSAL:
    DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)


def join(eagerly: bool) -> None:
    """If eager, communicators are made with their groups, by splitting, and not on first use."""
    dist.init_process_group(
        "gloo" if REHEARSAL else "nccl",
        store=dist.FileStore(str(FOLDER / "store"), SIZE),
        rank=RANK,
        world_size=SIZE,
        device_id=DEVICE if eagerly and not REHEARSAL else None,
    )


def needs_gpu() -> None:
    if REHEARSAL:
        raise Skip("it needs a GPU")


def data(rank: int, count: int, seed: int = 0) -> Tensor:
    """Numbers from 1 to 3, on the CPU: sums and products of four are exact in every type."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    return torch.randint(1, 4, (count,), generator=generator, dtype=torch.float32)


def mine(count: int, seed: int = 0) -> Tensor:
    return data(RANK, count, seed).to(DEVICE)


def everyones(count: int, seed: int = 0) -> Tensor:
    return torch.stack([data(rank, count, seed) for rank in range(SIZE)])


def blank(*shape: int) -> Tensor:
    return torch.full(shape, -1.0, device=DEVICE)


def digest(tensors: list[Tensor]) -> str:
    """A short text that changes with any bit of the tensors."""
    flat = torch.cat([each.detach().cpu().flatten().view(torch.uint8) for each in tensors])
    return hashlib.sha256(flat.numpy()).hexdigest()[:12]


def expect_equal(found: Tensor, wanted: Tensor, what: str, within: float = 0) -> None:
    found, wanted = (x.detach().cpu().double().flatten() for x in (found, wanted))
    wrong = (~((found - wanted).abs() <= within)).nonzero().flatten()
    expect(
        len(wrong) == 0,
        f"{what}: {len(wrong)} of {len(found)} are wrong; at {wrong[:3].tolist()} "
        f"are {found[wrong[:3]].tolist()}, not {wanted[wrong[:3]].tolist()}",
    )
