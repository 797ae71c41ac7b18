"""A graph of the calls that a server of vLLM's makes for each token."""

from engine_rank import COUNT, capture
from rank import RANK, SIZE
from torch_rank import blank, everyones, expect_equal, mine
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator


class Decoder:
    def __init__(self, comm: PyNcclCommunicator) -> None:
        self.comm = comm
        self.input, self.total, self.exchanged = (blank(SIZE * COUNT) for _ in range(3))
        self.gathered, self.small = blank(SIZE, SIZE * COUNT), blank(8)
        self.replay = capture(self._step)

    def check(self, seed: int) -> None:
        """Replays the graph on new data, and makes an eager call after it."""
        self.input.copy_(mine(SIZE * COUNT, seed))
        self.replay()
        eager, inputs = self.comm.all_reduce(self.input), everyones(SIZE * COUNT, seed)
        expect_equal(self.total, inputs.sum(0), f"all_reduce of replay {seed}")
        expect_equal(self.small, inputs.sum(0)[:8], f"small all_reduce of replay {seed}")
        expect_equal(self.gathered, inputs, f"all_gather of replay {seed}")
        expect_equal(self.exchanged, inputs.chunk(SIZE, 1)[RANK], f"all_to_all of replay {seed}")
        expect_equal(eager, inputs.sum(0), f"the eager call after replay {seed}")

    def _step(self) -> None:
        self.comm.all_reduce(self.input, self.total)
        self.comm.all_reduce(self.input[:8], self.small)
        self.comm.all_gather(self.gathered, self.input)
        self.comm.all_to_all_single(self.exchanged, self.input, [COUNT] * SIZE, [COUNT] * SIZE)
