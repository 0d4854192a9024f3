"""The order of copies and blocks. A CPU's streams do nothing, so these stand in for a GPU's at their least helpful."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from h3run.model.hardware import Hardware
from h3run.model.memory.streaming import BlockStack
from h3run.progress import silent

BLOCKS = 7


def numbered_blocks(reads):
    def read(indices):
        for index in indices:
            reads.append(index)
            yield {"weight": torch.full((3,), index + 1.0)}

    blocks = [torch.nn.RMSNorm(3, device="meta") for _ in range(BLOCKS)]
    return BlockStack(blocks, read, Hardware(torch.device("cpu"), "fp32"))


class LateStream(TorchDispatchMode):
    """Does its work in order, but only when something waits for it. As a context, it takes over the copies."""

    def __init__(self):
        super().__init__()
        self.work, self.done = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is not torch.ops.aten.copy_.default:
            return operator(*args, **kwargs or {})
        self.work.append(partial(operator, *args))
        return args[0]

    def record_event(self):
        return partial(self._run_until, len(self.work))

    def wait_event(self, event):
        self.work.append(event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def _run_until(self, end):
        while self.done < end:
            self.work[self.done]()
            self.done += 1


@pytest.mark.parametrize("streamed", [range(BLOCKS), (1, 2, 5), (6,)])
@pytest.mark.parametrize("ahead", ["copies", "blocks"])
def test_each_block_reads_its_own_weights_whichever_stream_runs_ahead(monkeypatch, streamed, ahead):
    streams = {"copies": LateStream(), "blocks": LateStream()}
    backend = SimpleNamespace(
        Stream=lambda: streams["copies"], current_stream=lambda: streams["blocks"], stream=lambda stream: stream
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    stack, read = numbered_blocks([]), []
    stack.place(streamed, (), silent)

    for _ in range(2):
        for block in stack:
            streams["blocks"].work.append(lambda block=block: read.append(block.weight.tolist()))
    for name in (ahead, "blocks"):
        streams[name].record_event()()
    assert read == [[index + 1.0] * 3 for index in range(BLOCKS)] * 2


def test_only_the_blocks_that_move_are_read_and_a_move_may_be_interrupted():
    stack = numbered_blocks(reads := [])
    stack.place((1, 4), (6,), silent)
    assert reads == [0, 1, 2, 3, 4, 5]

    def interrupting(stage, done, total):
        if done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stack.place((1, 2, 3), (0,), interrupting)
    stack.place((1, 2, 3), (0,), silent)
    assert reads[6:] == [2, 3, 4, 6]
    assert [block.weight[0].item() for block in stack] == [1, 2, 3, 4, 5, 6, 7]
    assert (stack.device_bytes, stack.ram_bytes) == (3 * 12 + 2 * 512, 3 * 512)
