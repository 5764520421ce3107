"""One forward and one backward kernel for RMSNorm, LayerNorm and all their fused forms.

Every operand has the same rank. The last axis is normalised, and an axis of size 1 broadcasts.
An operand that is absent and a result that is not asked for add no instruction.
"""

from pallasnorm.kernels._row_norm.backward import backward
from pallasnorm.kernels._row_norm.forward import forward
from pallasnorm.kernels._row_norm.tiling import obstacle

__all__ = ["backward", "forward", "obstacle"]
