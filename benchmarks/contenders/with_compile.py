"""`torch.compile` of the eager version, specialised to each shape."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.cases import Case
from benchmarks.contenders import with_torch

# All cases are one function, and past these limits it would quietly run eagerly.
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**6


def build(case: Case) -> Callable[..., Any]:
    return torch.compile(with_torch.build(case), dynamic=False, fullgraph=True)
