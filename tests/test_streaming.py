"""The order of copies and blocks. A CPU's streams do nothing, so these stand in for a GPU's at their least helpful."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from h3run.loader.streaming import BlockStack

BLOCKS = 7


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
    blocks = [torch.nn.ParameterList([torch.full((3,), index + 1.0)]) for index in range(BLOCKS)]
    stack, read = BlockStack(blocks, streamed, torch.device("cpu")), []

    for _ in range(2):
        for block in stack:
            streams["blocks"].work.append(lambda block=block: read.append(block[0].tolist()))
    for name in (ahead, "blocks"):
        streams[name].record_event()()
    assert read == [[index + 1.0] * 3 for index in range(BLOCKS)] * 2
