"""A rank of JAX: each collective, and training with sharded parameters."""

import hashlib
import os

import jax
import numpy
from jax import lax
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from rank import RANK, REHEARSAL, SIZE, Skip, by_name, expect, run_checks, shared_port

# Ranks may share a GPU, and two runs must choose the same kernels.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_FLAGS"] = (
    "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0 "
    # XLA otherwise insists on its own kernel for this call.
    "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback=true"
)
jax.config.update("jax_platforms", "cpu" if REHEARSAL else "cuda")
ADDRESS = f"127.0.0.1:{shared_port()}"
GPUS = None if REHEARSAL else [RANK % int(os.environ["CHECK_GPUS"])]
jax.distributed.initialize(ADDRESS, SIZE, RANK, GPUS, coordinator_bind_address=ADDRESS)

MESH, ROWS = Mesh(jax.devices(), ["ranks"]), PartitionSpec("ranks")
INPUTS = numpy.random.default_rng(0).integers(1, 4, (SIZE, SIZE * 50_001)).astype("f")


def _sharded(array: numpy.ndarray) -> jax.Array:
    sharding = NamedSharding(MESH, ROWS)
    return jax.make_array_from_callback(array.shape, sharding, lambda rows: array[rows])


def _expect(name: str, collective, wanted: numpy.ndarray, kind=jnp.float32) -> None:
    def on_each_rank(row: jax.Array) -> jax.Array:
        return collective(row[0].astype(kind))[None]

    program = jax.shard_map(on_each_rank, mesh=MESH, in_specs=ROWS, out_specs=ROWS, check_vma=False)
    found = jax.jit(program)(_sharded(INPUTS)).addressable_data(0)
    expect(numpy.array_equal(numpy.asarray(found)[0].astype("f"), wanted), f"{name} is wrong")


def reductions() -> None:
    for kind in jnp.float32, jnp.bfloat16, jnp.int32:
        _expect(f"psum of {kind}", lambda x: lax.psum(x, "ranks"), INPUTS.sum(0), kind)
    _expect("pmean", lambda x: lax.pmean(x, "ranks"), INPUTS.mean(0))
    _expect("pmax", lambda x: lax.pmax(x, "ranks"), INPUTS.max(0))
    _expect("pmin", lambda x: lax.pmin(x, "ranks"), INPUTS.min(0))
    wanted = numpy.split(INPUTS.sum(0), SIZE)[RANK]
    _expect("psum_scatter", lambda x: lax.psum_scatter(x, "ranks", tiled=True), wanted)


def moves() -> None:
    _expect("all_gather", lambda x: lax.all_gather(x, "ranks"), INPUTS)
    wanted = numpy.split(INPUTS, SIZE, 1)[RANK].ravel()
    _expect("all_to_all", lambda x: lax.all_to_all(x, "ranks", 0, 0, tiled=True), wanted)
    ring = [(rank, (rank + 1) % SIZE) for rank in range(SIZE)]
    _expect("ppermute", lambda x: lax.ppermute(x, "ranks", ring), INPUTS[RANK - 1])
    _expect(
        "one-way ppermute", lambda x: lax.ppermute(x, "ranks", [(0, 1)]), INPUTS[0] * (RANK == 1)
    )


def broadcast() -> None:
    if REHEARSAL:
        raise Skip("JAX has it only on GPUs")
    _expect("pbroadcast", lambda x: lax.pbroadcast(x, ("ranks",), SIZE - 1), INPUTS[-1])


def ragged_all_to_all() -> None:
    """Each rank sends rank r the first r + 1 of the ten elements from 10 r on."""
    if REHEARSAL:
        raise Skip("JAX has it only on GPUs")

    def exchange(row: jax.Array) -> jax.Array:
        peers, own = jnp.arange(SIZE), jnp.full(SIZE, lax.axis_index("ranks"))
        places = 10 * peers, peers + 1, 10 * own, own + 1
        return lax.ragged_all_to_all(row, jnp.zeros(10 * SIZE), *places, axis_name="ranks")

    wanted = numpy.zeros((SIZE, 10), "f")
    wanted[:, : RANK + 1] = INPUTS[:, 10 * RANK : 11 * RANK + 1]
    _expect("ragged_all_to_all", exchange, wanted.ravel())


def training() -> str:
    """The compiler places the collectives, for a batch and parameters that are split by rows."""
    random = numpy.random.default_rng(1)
    weights = [_sharded(random.normal(0, 0.05, (256, 256)).astype("f")) for _ in range(3)]
    batch = _sharded(random.normal(0, 1, (512, 256)).astype("f"))

    def loss_of(weights: list[jax.Array], batch: jax.Array) -> jax.Array:
        hidden = batch
        for weight in weights:
            hidden = jnp.tanh(hidden @ weight)
        return jnp.mean((hidden - batch) ** 2)

    def descend(weights: list[jax.Array], batch: jax.Array):
        loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
        return loss, [weight - 5 * gradient for weight, gradient in zip(weights, gradients)]

    shardings = NamedSharding(MESH, PartitionSpec()), NamedSharding(MESH, ROWS)
    step, losses = jax.jit(descend, out_shardings=shardings), []
    for _ in range(10):
        loss, weights = step(weights, batch)
        losses.append(float(loss))
    expect(losses[-1] < 0.9 * losses[0], f"the losses are {losses}")
    shards = [numpy.asarray(weight.addressable_data(0)) for weight in weights]
    digest = hashlib.sha256(numpy.array(losses).tobytes() + numpy.array(shards).tobytes())
    return f"loss {losses[0]:.6f} to {losses[-1]:.6f}, {digest.hexdigest()[:12]}"


run_checks(by_name(reductions, moves, training, broadcast, ragged_all_to_all))
jax.distributed.shutdown()
