"""What the launchers need to know about the device that a kernel will run on."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """A GPU, or the interpreter standing in for one.

    Attributes:
      multiprocessors: How many SMs a grid must fill.
      hopper: Whether the card has clusters, bulk prefetch and float8 (compute capability 9 and up).
      warpgroups: Whether a row may be shared among several warpgroups.
      interpret: Whether the kernel runs in Pallas's GPU interpreter.
    """

    multiprocessors: int
    hopper: bool = True
    warpgroups: bool = True
    interpret: bool = False


H100 = Target(multiprocessors=132)

# The interpreter gives each warpgroup a thread of XLA's CPU pool, and hangs at a barrier if the
# pool is smaller than the block. So it gets blocks of one warpgroup, which it has the registers for.
# It gets few multiprocessors so that small inputs reach the loops that large ones reach on a card.
INTERPRETER = Target(multiprocessors=2, warpgroups=False, interpret=True)


def of_device(device: Any) -> Target | None:
    """The target for an NVIDIA GPU, or `None` if it is older than Ampere."""
    major = int(device.compute_capability.split(".")[0])
    return Target(multiprocessors=device.core_count, hopper=major >= 9) if major >= 8 else None
