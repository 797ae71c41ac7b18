"""torchft's own package, with anyccl as its process group. Each rank is a replica."""

import os
import socket
import sys
import threading
from datetime import timedelta

import anyccl
import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, run, succeed
from torch._C._distributed_c10d import AllgatherOptions

TIMEOUT = timedelta(seconds=PATIENCE)
STEPS = 6


@pytest.fixture(autouse=True)
def torchft(needs):
    needs("torchft")


def loopback_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    return dist.TCPStore("127.0.0.1", port, **options)


@pytest.fixture
def address():
    """That of a store which outlives the replicas."""
    store = loopback_store()
    yield f"127.0.0.1:{store.port}"


def configured(rank, address):
    from anyccl.torchft import ProcessGroupAnyccl

    group = ProcessGroupAnyccl(TIMEOUT)
    group.configure(f"{address}/first", str(rank.number), rank.number, rank.size)
    return group


def total(group, value, device="cpu"):
    tensor = torch.tensor([float(value)], device=device)
    assert group.allreduce([tensor], dist.AllreduceOptions()).wait(TIMEOUT)
    return tensor.item()


def collectives(rank, address):
    group, size = configured(rank, address), rank.size
    assert (group.rank(), group.size()) == (rank.number, size)
    assert group.getBackendName() == "torchft-anyccl"
    everyones = torch.arange(size, dtype=torch.float32, device=rank.device)

    def own():
        return everyones[rank.number : rank.number + 1].clone()

    def gives(work, tensor, expected):
        work.wait()
        torch.testing.assert_close(tensor, expected)

    summed = everyones.sum(0, keepdim=True)
    (result,) = group.allreduce([own()], dist.AllreduceOptions()).get_future().wait()
    torch.testing.assert_close(result, summed)
    x, y = own(), own()
    gives(group.allreduce_coalesced([x, y], dist.AllreduceCoalescedOptions()), y, summed)
    gives(group.broadcast_one(x := own(), 1), x, everyones[1:2])
    x = torch.empty_like(everyones)
    gives(group.allgather([list(x.split(1))], [own()], AllgatherOptions()), x, everyones)
    x = torch.empty_like(everyones)
    gives(group.allgather_into_tensor_coalesced([x], [own()], AllgatherOptions()), x, everyones)
    x = torch.empty_like(everyones)
    gives(group.alltoall_base(x, own().repeat(size), [], [], dist.AllToAllOptions()), x, everyones)
    options, x, y = dist.ReduceScatterOptions(), own(), own()
    gives(group.reduce_scatter([x], [list(everyones.split(1))], options), x, size * own())
    gives(group.reduce_scatter_tensor_coalesced([y], [everyones], options), y, size * own())
    if rank.number < 2:
        x = own()
        gives(group.send([x], 0, 7) if rank.number else group.recv([x], 1, 7), x, everyones[1:2])
    group.barrier(dist.BarrierOptions()).wait()
    assert group.errored() is None
    group.shutdown()


def test_the_collectives(devices, address):
    run(collectives, devices, address, backend=None)


def death(rank, address):
    group = configured(rank, address)
    assert total(group, 1, rank.device) == rank.size
    rank.signal(f"summed-{rank.number}")
    if rank.number == rank.size - 1:
        for other in range(rank.size):
            rank.expect(f"summed-{other}")
        os._exit(0)
    tensor = torch.ones(1, device=rank.device)
    group.allreduce([tensor], dist.AllreduceOptions()).get_future().wait()
    # The manager too waits for the GPU before it asks.
    tensor.item()
    assert isinstance(group.errored(), anyccl.RemoteError)
    assert not group.allreduce([tensor], dist.AllreduceOptions()).wait(TIMEOUT)
    with pytest.raises(anyccl.Error):
        group.broadcast_one(tensor, 0).wait(TIMEOUT)
    group.configure(f"{address}/second", str(rank.number), rank.number, rank.size - 1)
    assert (total(group, 1, rank.device), group.errored()) == (rank.size - 1, None)
    group.shutdown()


def test_the_group_is_configured_again_after_a_death(devices, address):
    run(death, devices, address, backend=None)


def abort(rank, address):
    group = configured(rank, address)
    assert total(group, 1) == 2
    if rank.number == 0:
        work = group.allreduce([torch.ones(1)], dist.AllreduceOptions())
        with pytest.raises(anyccl.Timeout, match="still running"):
            work.wait(timedelta(milliseconds=10))
        (thread := threading.Thread(target=group.abort)).start()
        assert not work.wait()
        thread.join()
        assert "aborted" in str(group.errored())
        with pytest.raises(anyccl.Error, match="must be configured.*aborted"):
            group.barrier(dist.BarrierOptions())
        rank.signal("aborted")
    rank.expect("aborted")
    # The ranks trade places.
    group.configure(f"{address}/second", str(rank.number), 1 - rank.number, 2)
    assert (total(group, 1), group.errored(), group.rank()) == (2, None, 1 - rank.number)
    group.shutdown()


def test_an_abort_ends_a_call_and_is_an_error_until_the_next_quorum(address):
    run(abort, "cpu,cpu", address, backend=None)


def lateness(rank, address):
    group = configured(rank, address)
    assert total(group, 1) == 2
    if rank.number == 0:
        group.set_timeout(timedelta(milliseconds=300))
        group.allreduce([torch.ones(1)], dist.AllreduceOptions())
        assert isinstance(group.errored(), anyccl.Timeout)
        rank.signal("timed-out")
    rank.expect("timed-out")
    group.abort()


def test_a_late_replica_is_an_error(address):
    run(lateness, "cpu,cpu", address, backend=None)


def make_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 1, dtype=torch.float64)
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def loss_of(model, step, replica):
    generator = torch.Generator().manual_seed(10 * step + replica)
    return model(torch.randn(4, 3, dtype=torch.float64, generator=generator)).square().mean()


def make_manager(rank, lighthouse, store, model, optimizer):
    import torchft.manager
    from anyccl.torchft import ProcessGroupAnyccl
    from torchft.checkpointing.pg_transport import PGTransport

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    # The manager has no option for this, and would listen on every interface.
    server = torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **named: server(**named | {"bind": "127.0.0.1:0"})
    group = ProcessGroupAnyccl(TIMEOUT)
    return torchft.Manager(
        pg=group,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=2,
        use_async_quorum=False,
        init_sync=False,
        replica_id=f"replica_{rank.number}",
        rank=0,
        world_size=1,
        hostname="127.0.0.1",
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
        timeout=TIMEOUT,
        quorum_timeout=TIMEOUT,
    )


def replica(rank, lighthouse):
    """Replica 1 dies in step 2. No quorum forms until replica 2 has come, with other weights."""
    import torchft

    if rank.number == 2:
        rank.expect("discarded")
    model, plain_optimizer = make_model(seed=rank.number // 2)
    store = loopback_store()
    manager = make_manager(rank, lighthouse, store, model, plain_optimizer)
    # With a bucket for each parameter, an all-reduce follows the one that fails.
    wrapped = torchft.DistributedDataParallel(manager, model, bucket_cap_mb=1e-6)
    optimizer = torchft.Optimizer(manager, plain_optimizer)
    while manager.current_step() < STEPS:
        optimizer.zero_grad()
        step = manager.current_step()
        loss = loss_of(wrapped, step, rank.number)
        rank.signal(f"{rank.number}-in-{step}")
        if (rank.number, step) == (1, 2):
            rank.expect("0-in-2")
            os._exit(0)
        loss.backward()
        optimizer.step()
        if manager.current_step() == step:
            assert "died" in str(manager.errored())
            rank.signal("discarded")

    expected, reference = make_model(seed=0)
    for step in range(STEPS):
        reference.zero_grad()
        (sum(loss_of(expected, step, each) for each in (0, 1 if step < 2 else 2)) / 2).backward()
        reference.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    rank.signal(f"finished-{rank.number}")
    rank.expect(f"finished-{2 - rank.number}")
    manager.shutdown()


def test_a_manager_discards_the_failed_step_and_heals_a_new_replica():
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(bind="127.0.0.1:0", min_replicas=2)
    try:
        port = server.address().rpartition(":")[2]
        run(replica, "cpu,cpu,cpu", f"http://127.0.0.1:{port}", backend=None)
    finally:
        server.shutdown()


def test_nothing_else_imports_torchft():
    code = "import sys, anyccl.elastic, anyccl.balance; print('torchft' in sys.modules)"
    assert succeed(sys.executable, "-c", code).strip() == "False"
