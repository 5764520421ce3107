"""One forward and one backward kernel for every rotary op, with or without a norm of each head.

Operands have the same number of batch axes, then the axes that `RotaryOptions` names, then their
channels. An axis of size 1 broadcasts.
"""

from pallasnorm.kernels._rotary.passes import backward, forward
from pallasnorm.kernels._rotary.tiling import obstacle

__all__ = ["backward", "forward", "obstacle"]
