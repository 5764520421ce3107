"""Two processes on loopback. Run as a program, this file is one of them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, address, str(rank)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        for worker in workers:
            output, _ = worker.communicate(timeout=240)
            assert worker.returncode == 0, output
            assert "batch_norm agrees" in output
    finally:
        for worker in workers:
            worker.kill()


def work(address, rank):
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    from tests.support.checks import assert_trees_close
    from tests.transforms.ops import OPS, W, X, grad_of

    sharding = NamedSharding(Mesh(jax.devices(), "batch"), P("batch"))
    x = jax.make_array_from_process_local_data(sharding, X[rank : rank + 1])
    for op in ("rms_norm", "batch_norm"):
        ours = jax.jit(grad_of(OPS[op]("interpret")))(x, W)
        loss, (d_x, d_w) = grad_of(OPS[op]("xla"))(X, W)
        own = jax.tree.map(lambda array: np.asarray(array.addressable_data(0)), ours)
        assert_trees_close(own, (loss, (d_x[rank : rank + 1], d_w)))
        print(op, "agrees")


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]))
