"""Liger Kernel, in the forms that leave their inputs as they are."""

from collections.abc import Callable
from typing import Any

from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerStridedRopeFunction

from benchmarks.cases import EPSILON, Case


def build(case: Case) -> Callable[..., Any] | None:
    def rope(constants: dict[str, Any], q: Any, k: Any) -> Any:
        tables = constants["cos"], constants["sin"]
        return LigerStridedRopeFunction.apply(q, k, *tables, None, case.layout.index("s"))

    return {
        "rms": lambda _, *args: LigerRMSNormFunction.apply(*args, EPSILON, 0.0, "llama", False),
        "ln": lambda _, *args: LigerLayerNormFunction.apply(*args, EPSILON),
        "add_rms": lambda _, *args: LigerFusedAddRMSNormFunction.apply(*args, EPSILON),
        **dict.fromkeys(["rope", "rope_sbhd", "rope_partial"], rope),
    }.get(case.op)


def adapt(case: Case, arrays: list[Any]) -> list[Any]:
    """Its rotation takes queries and keys together, so it gets half of the heads as each."""
    if "rope" not in case.op:
        return arrays
    return [half.contiguous() for half in arrays[0].chunk(2, dim=2)]
