"""What is measured. A case is written `op:shape:dtype`, as in `rms:16384x4096:bf16`."""

import argparse
import dataclasses
import itertools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np

DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}
QUANT_SCALE = 20.0
EPSILON = 1e-5
GROUPS = 32
SCALED_BLOCKS = {"rms_fp8_row": None, "rms_fp8_block": 128, "rms_mxfp8": 32}
ACTIVATED = [
    f"{norm}_then_{activation}"
    for norm in ("bn", "gn", "instance")
    for activation in ("silu", "leaky_relu", "mish")
]
KEEP_RATE, SOFT_CAP = 0.9, 30.0
WIDENING = 4


@dataclasses.dataclass(frozen=True)
class Op:
    """An op's operands, and the least that it must move.

    Attributes:
      operands: A letter for each after x. `x`: of x's shape; `w`: one a column; `s`: one a column
        and sample; `c`: float32, one a channel; `f`: one a channel and sample; `m`: a
        matrix that widens x. The letters after that go by the product's shape.
      forward: Arrays of x's size that the forward pass reads or writes.
      backward: The same for the backward pass; 0 where there is none.
      flops: For each element of x, in the forward pass.
    """

    operands: str
    forward: float
    backward: float
    flops: int


OPS = {
    "rms": Op("w", 2, 3, 4),
    "ln": Op("ww", 2, 3, 7),
    "add_rms": Op("xw", 4, 4, 5),
    "rms_int8": Op("w", 1.5, 0, 5),
    "rms_fp8": Op("w", 1.5, 0, 5),
    "rms_fp8_row": Op("w", 1.5, 0, 6),
    "rms_fp8_block": Op("w", 1.5, 0, 6),
    "rms_mxfp8": Op("w", 1.5, 0, 6),
    "sandwich": Op("xww", 4, 6, 9),
    "rms_add": Op("xw", 3, 3, 5),
    "ln_add": Op("xww", 3, 3, 8),
    "gate_rms": Op("xw", 3, 5, 9),
    "rms_gate": Op("xw", 3, 5, 9),
    "rms_silu": Op("w", 2, 3, 8),
    "l2": Op("", 2, 3, 3),
    "ln_nchw": Op("cc", 2, 3, 7),
    "ada": Op("ss", 2, 3, 8),
    "ada_token": Op("xxx", 5, 9, 8),
    "tileops_ada": Op("xx", 4, 0, 7),
    "tileops_ada_zero": Op("xxx", 5, 0, 8),
    "gate_ada": Op("xsss", 4, 6, 10),
    **dict.fromkeys(
        ["rope", "rope_pairs", "rope_partial", "rope_sbhd", "rope_bhsd", "rope_thd", "rope_decode"],
        Op("", 2, 2, 3),
    ),
    **dict.fromkeys(["rope_mla", "rope_mla_pairs", "rope_samples", "qkv_rope"], Op("", 2, 2, 3)),
    "qkv_rms_rope": Op("ww", 2, 2 + 5 / 6, 7),  # The backward pass reads no v.
    "rms_rope": Op("w", 2, 3, 7),
    **dict.fromkeys(["bn_nchw", "bn_nhwc", "bn_relu"], Op("cc", 2, 3, 7)),
    "bn_add_relu": Op("ccx", 3, 4, 9),
    **dict.fromkeys(["gn_silu", "gn_silu_nchw"], Op("cc", 2, 3, 11)),
    "gn_film_silu": Op("ccff", 2, 3, 13),
    "instance": Op("cc", 2, 3, 7),
    # No op has these. Our kernels come from `fuse`.
    "ln_gelu": Op("ww", 2, 3, 15),
    "add_rms_gate": Op("xxw", 4, 6, 10),
    "rms_cap": Op("w", 2, 3, 7),
    "dropout_add_ln": Op("xwww", 3.5, 5.5, 10),
    **{name: Op("cc", 2, 3, 11) for name in ACTIVATED},
    "conv_bn": Op("mcc", 1 + WIDENING, 2 + WIDENING, 7 * WIDENING),
    "conv_bn_add_relu": Op("mccx", 1 + 2 * WIDENING, 2 + 2 * WIDENING, 9 * WIDENING),
}
# Forward mode: x and every operand has a tangent, and so has each result.
OPS |= {
    f"{name}_jvp": Op(f"{op.operands}x{op.operands}", 2 * op.forward, 0, 3 * op.flops)
    for name, op in OPS.items()
    if name in ("rms", "ln", "add_rms", "ada", "rope", "rms_rope")
}


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def parse(cls, text: str) -> "Case":
        try:
            op, shape, dtype = text.split(":")
            OPS[op], DTYPES[dtype]
            return cls(op, tuple(map(int, shape.split("x"))), dtype)
        except (KeyError, ValueError):
            raise ValueError(
                f"A case must be a suite ({', '.join(SUITES)}) or `op:shape:dtype`, with an op of "
                f"{', '.join(OPS)} and a dtype of {', '.join(DTYPES)}, but got {text!r}."
            ) from None

    def __str__(self) -> str:
        return f"{self.op}:{'x'.join(map(str, self.shape))}:{self.dtype}"

    @property
    def primal(self) -> "Case":
        """What a forward-mode case differentiates. Any other case is its own."""
        return dataclasses.replace(self, op=self.op.removesuffix("_jvp"))

    @property
    def channel_axis(self) -> int:
        return 1 if "nchw" in self.op else len(self.shape) - 1

    @property
    def has_backward(self) -> bool:
        return OPS[self.op].backward > 0

    @property
    def operands(self) -> list[jax.ShapeDtypeStruct]:
        dtype, letters, depth = DTYPES[self.dtype], OPS[self.op].operands, self.shape[-1]
        width = depth * WIDENING if "m" in letters else depth
        shape = *self.shape[:-1], width
        kinds = {
            "x": (shape, dtype),
            "m": ((depth, width), dtype),
            "w": ((width,), dtype),
            "s": ((self.shape[0], 1, width), dtype),
            "c": ((shape[self.channel_axis],), jnp.float32),
            "f": ((self.shape[0], *[1] * (len(self.shape) - 2), width), dtype),
        }
        return [
            jax.ShapeDtypeStruct(*own)
            for own in [(self.shape, dtype), *map(kinds.__getitem__, letters)]
        ]

    @property
    def bytes(self) -> dict[str, float]:
        op, size = OPS[self.op], math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize
        passes = {"forward": op.forward, "backward": op.backward, "both": op.forward + op.backward}
        return {name: count * size for name, count in passes.items()}

    @property
    def flops(self) -> int:
        return OPS[self.op].flops * math.prod(self.shape)

    # Rotary ops only.

    @property
    def layout(self) -> str:
        return {"rope_sbhd": "sbhd", "rope_bhsd": "bhsd", "rope_thd": "shd"}.get(self.op, "bshd")

    @property
    def rotated(self) -> range:
        """The channels that turn. MLA's are the last third."""
        size = self.shape[-1]
        start = 2 * size // 3 if "mla" in self.op else 0
        return range(start, size // 2 if self.op == "rope_partial" else size)

    @property
    def interleaved(self) -> bool:
        return self.op.endswith("pairs")

    @property
    def heads(self) -> tuple[int, int]:
        """Those of q, and those of k or of v: a sixth of a packed x."""
        kv_heads = self.shape[2] // 6
        return self.shape[2] - 2 * kv_heads, kv_heads

    def constants(self) -> dict[str, np.ndarray]:
        """A dropout's mask; or half-width float32 tables, and what picks their rows."""
        if "dropout" in self.op:
            return {"mask": np.random.default_rng(0).random(self.shape, np.float32) < KEEP_RATE}
        if "rope" not in self.op:
            return {}
        tokens = self.shape[self.layout.index("s")]
        pairs = len(self.rotated) // 2
        rows = 4096 if self.op == "rope_decode" else tokens
        angles = np.outer(np.arange(rows), 1e4 ** (-np.arange(pairs) / pairs)).astype(np.float32)
        if self.op == "rope_samples":
            angles = np.stack([np.roll(angles, i, axis=0) for i in range(self.shape[0])])
        if self.op == "rope_thd":
            ends = np.array([0, 0.05, 0.3, 0.35, 0.6, 0.8, 1]) * tokens
            return {"freqs": angles, "cu_seqlens": ends.astype(np.int32)}
        tables: dict[str, np.ndarray] = {"cos": np.cos(angles), "sin": np.sin(angles)}
        if self.op == "rope_decode":
            tables["positions"] = np.arange(self.shape[0], dtype=np.int32)[:, None] * 97 % rows
        return tables


def _row_grid(widths: list[int] | range) -> list[str]:
    grid = itertools.product(("f16", "f32"), (132, 2112), widths)
    return [f"rms:{rows}x{width}:{dtype}" for dtype, rows, width in grid]


def _batch_grid() -> list[str]:
    shapes = [
        *itertools.product((64, 512), (32, 64, 128), (2, 8, 64, 128)),
        *itertools.product((2, 8, 64), (2, 8, 32), (2, 8, 64, 256)),
    ]
    return [
        f"bn_nchw:{n}x{c}x{side}x{side}:{dtype}"
        for dtype in ("f16", "f32")
        for n, c, side in dict.fromkeys(shapes)
        if side != 128 or dtype == "f16"
    ]


SUITES = {
    "norms": """
        rms:16384x4096:bf16 rms:8192x8192:bf16 rms:65536x1024:bf16 rms:16384x5120:bf16
        rms:524288x128:bf16 rms:2112x32768:f16 rms:2112x8192:f32 rms:132x4096:f16
        ln:65536x768:bf16 ln:16384x4096:bf16 ln:589824x128:bf16
        ln:16384x4104:bf16 ln:4096x16384:bf16 ln:65536x1001:bf16 ln:8192x8191:bf16
    """.split(),
    "fused": """
        add_rms:16384x4096:bf16 ada:32x1024x1152:bf16 ada:4x4096x3072:bf16 ada:1000x16x1152:bf16
        ada_token:16384x1152:bf16 gate_ada:4x4096x3072:bf16
        rms_int8:16384x4096:bf16 rms_fp8:16384x4096:bf16
    """.split(),
    "forms": """
        sandwich:16384x3840:bf16 sandwich:65536x640:bf16 rms_add:16384x4096:bf16
        ln_add:262144x192:bf16 gate_rms:16384x4096:bf16 rms_gate:4x4096x32x128:bf16
        rms_silu:1048576x96:bf16 l2:4x4096x32x128:bf16
        ln_nchw:2x128x262144:bf16 ln_nchw:128x96x56x56:bf16 ln_nchw:512x384x14x14:bf16
        ln_nchw:512x768x7x7:bf16 ln_nchw:8x1024x8192:bf16 ln_nchw:1x8192x8192:bf16
        rms_fp8_row:16384x4096:bf16 rms_fp8_block:16384x4096:bf16 rms_mxfp8:16384x4096:bf16
    """.split(),
    "forward_mode": """
        ln_jvp:4x4096x3072:bf16 rms_jvp:16384x4096:bf16 add_rms_jvp:16384x4096:bf16
        ada_jvp:32x1024x1152:bf16 rope_jvp:4x4096x32x128:bf16 rms_rope_jvp:4x4096x32x128:bf16
        ln_jvp:65536x768:bf16 ln_jvp:65536x1001:bf16
    """.split(),
    "tileops": [
        f"{op}:{shape}"
        for op in ("tileops_ada", "tileops_ada_zero")
        for shape in (
            "1024x1152:f16",
            "1024x1152:bf16",
            "2048x4096:f16",
            "2048x4096:bf16",
            "1x4096:bf16",
        )
    ],
    "rotary": """
        rope:4x4096x32x128:bf16 rope_pairs:4x4096x32x128:bf16 rope_thd:16384x32x128:bf16
        rms_rope:4x4096x32x128:bf16 rope_sbhd:4096x4x32x128:bf16 rope_bhsd:4x32x4096x128:bf16
        rope_partial:4x4096x32x128:bf16 rope:4x4096x8x128:bf16 rope_decode:32x1x32x128:bf16
        rope:8x4096x32x32:bf16 rope:4x4096x8x512:bf16 rope_partial:16x2048x20x64:f16
        rms_rope:2x4096x32x128:f32 rope_samples:4x4096x32x128:bf16
        rope_mla:4x4096x32x192:bf16 rope_mla_pairs:4x4096x32x192:bf16
        qkv_rope:4x4096x48x128:bf16 qkv_rms_rope:4x4096x48x128:bf16
    """.split(),
    "batch_norm": """
        bn_nchw:512x128x64x64:f16 bn_nchw:64x32x64x64:f32 bn_nchw:512x128x8x8:f16
        bn_nchw:64x2x256x256:f16 bn_nchw:256x256x28x28:bf16 bn_nchw:256x2048x7x7:bf16
        bn_nchw:256x1024x14x14:bf16 bn_nchw:128x192x35x35:bf16 bn_nchw:64x32x149x149:bf16
        bn_nhwc:256x56x56x64:bf16 bn_nhwc:256x14x14x1024:bf16 bn_nhwc:256x7x7x512:bf16
        bn_nhwc:256x224x224x3:bf16
        bn_relu:256x56x56x64:bf16 bn_relu:256x14x14x256:bf16
        bn_add_relu:256x28x28x512:bf16 bn_add_relu:256x7x7x2048:bf16
    """.split(),
    "conv_batch_norm": """
        conv_bn_add_relu:128x56x56x64:bf16 conv_bn_add_relu:128x28x28x128:bf16
        conv_bn:128x56x56x64:bf16
    """.split(),
    "group_norm": """
        gn_silu:32x64x64x320:bf16 gn_silu:8x256x256x128:bf16 gn_silu:2x512x512x128:bf16
        gn_silu:128x16x16x1280:bf16 gn_silu_nchw:32x320x64x64:bf16 gn_film_silu:128x64x64x128:bf16
        instance:16x128x128x128:bf16
    """.split(),
    "generated": """
        ln_gelu:16384x4096:bf16 add_rms_gate:16384x4096:bf16 rms_cap:16384x4096:bf16
        dropout_add_ln:65536x768:bf16
    """.split(),
    "activations": [
        f"{op}:{shape}:bf16"
        for op, shape in zip(
            ACTIVATED,
            np.repeat(["256x28x28x128", "32x64x64x320", "16x128x128x128"], 3),
            strict=True,
        )
    ],
    "row_grid": _row_grid([128, 1152, 8320, 32768]),
    "batch_grid": _batch_grid()[::11],
}
DEFAULT_SUITES = list(SUITES)
for _name, _grid in ("row", _row_grid(range(128, 32768 + 1, 128))), ("batch", _batch_grid()):
    SUITES[f"full_{_name}_grid"] = _grid
    SUITES[f"random_{_name}_grid"] = random.Random(0).sample(_grid, math.ceil(len(_grid) / 8))


def add_argument(parser: argparse.ArgumentParser) -> None:
    meaning = f"suites ({', '.join(SUITES)}), or cases such as rms:16384x4096:bf16"
    parser.add_argument("cases", nargs="*", default=DEFAULT_SUITES, help=meaning)


def parse(parser: argparse.ArgumentParser, names: list[str]) -> dict[Case, str]:
    """The cases that a command line names, each with its suite."""
    try:
        return {
            Case.parse(text): name if name in SUITES else "chosen"
            for name in names
            for text in SUITES.get(name, [name])
        }
    except ValueError as error:
        parser.error(str(error))
