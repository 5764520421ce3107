"""Tokamax's Mosaic GPU kernel, on its heuristic tilings."""

from collections.abc import Callable
from typing import Any

from absl import flags, logging
from tokamax._src.ops.normalization.mosaic import PallasMosaicGpuNormalization

from benchmarks.cases import EPSILON, Case

flags.FLAGS.mark_as_parsed()  # Or Tokamax would parse our command line.
logging.set_verbosity(logging.ERROR)  # It warns of each shape that it has not tuned.

# Its forward pass may overwrite x. The benchmark keeps x, so XLA would first copy it: the
# clock does not see a copy, and the kernel would find its input in L2.
_KERNEL = PallasMosaicGpuNormalization(input_output_alias=False)


def build(case: Case) -> Callable[..., Any] | None:
    if case.op not in ("rms", "ln", "ln_nchw"):
        return None
    # The table lists each of these as its failure, and the run goes on.
    if case.shape[-1] % 2:
        raise NotImplementedError("not tried: odd widths have given no result in two minutes")
    if case.op == "ln_nchw" and case.shape[1] > 2048:  # Twice the width takes four times as long.
        raise NotImplementedError("not tried: a strided axis this wide takes minutes to compile")

    def norm(_: Any, x: Any, weight: Any, bias: Any = None) -> Any:
        options = {"axis": case.channel_axis, "subtract_mean": case.op != "rms"}
        return _KERNEL(x, weight, bias, epsilon=EPSILON, **options)

    return norm
