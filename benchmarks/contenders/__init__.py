"""Each contender is a module whose `build(case)` gives `function(constants, x, *operands)`.

It gives `None` for an op that the contender lacks. A module is imported only when it runs, so a
peer that is not installed is a line in the report.
"""

FRAMEWORKS = {
    "pallasnorm": "jax",
    "xla": "jax",
    "tokamax": "jax",
    "triton": "jax",
    "torch": "torch",
    "compile": "torch",
    "liger": "torch",
}
MODULES = {name: f"benchmarks.contenders.with_{name}" for name in FRAMEWORKS}
