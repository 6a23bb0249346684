import os
import socket
import sys

import torch

from tests.distributed_worker import train_all, with_additions
from tests.support import python


def test_two_ranks_agree_with_each_other_and_with_one_process(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}"),
        *("-m", "tests.distributed_worker", tmp_path),
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        timeout=300,
    )
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first.pop("additions"), with_additions(), rtol=0, atol=1e-3)
    drift, moved = first.pop("batch norm")
    assert drift < 1e-4 < moved
    torch.testing.assert_close(first, train_all(), rtol=0, atol=1e-5)
