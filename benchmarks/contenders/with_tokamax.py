"""Tokamax's Pallas Triton kernel, on its heuristic tilings."""

from collections.abc import Callable
from typing import Any

import tokamax
from absl import flags, logging

from benchmarks.cases import EPSILON, Case

flags.FLAGS.mark_as_parsed()  # Or Tokamax would parse our command line.
logging.set_verbosity(logging.ERROR)  # It warns of each shape that it has not tuned.


def build(case: Case) -> Callable[..., Any] | None:
    def norm(_: Any, x: Any, weight: Any, bias: Any = None) -> Any:
        centred = case.op == "ln"
        return tokamax.layer_norm(
            x, weight, bias, epsilon=EPSILON, subtract_mean=centred, implementation="triton"
        )

    return norm if case.op in ("rms", "ln") else None
