"""Decides how a norm's call is combined with the matrix products and other readers beside it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from pallasnorm._operands import Named
from pallasnorm.formulas._expressions import input_named
from pallasnorm.fusion._algebra.views import before_casts
from pallasnorm.fusion._graph.marks import CannotFuse, Policy, known_sharding
from pallasnorm.fusion._graph.nodes import Graph, Node, Value
from pallasnorm.fusion._graph.shardings import auto_devices
from pallasnorm.fusion._patterns import elementwise, folding, matmul_norm, names
from pallasnorm.fusion._patterns.affine import UNIT, Affine
from pallasnorm.fusion._patterns.match import Match, with_formula
from pallasnorm.fusion._patterns.matmul import Matmul, moved_axis, parameter_of
from pallasnorm.fusion._patterns.projections import terms_of
from pallasnorm.fusion._plan import costs
from pallasnorm.kernels._common.axes import cdiv
from pallasnorm.kernels._matmul_norm.config import WGMMA_M
from pallasnorm.kernels._matmul_norm.limits import ROW_MULTIPLE

# Folding reads each matrix once more, in float32. That must be cheap beside a pass over y.
_ROWS_A_COLUMN = 2
# Recomputing a product in each pass trades four passes over its result for two over its input.
_LEAST_WIDENING = 2
_CACHED_BYTES = 64 << 20
# A pass takes as long for a tile's padding as for real channels. A deep product has less to spare.
_LEAST_FILL, _LEAST_DEEP_FILL = 0.75, 0.9


def serving(graph: Graph, match: Match, shard: costs.Shard, policy: Policy) -> Match:
    """Folds the weight into later matrices and gives readers their own copies, where possible.

    It taps the readers' edges, and so changes the graph.
    """
    readers = list(_further_readers(match))
    try:
        match = _folded(graph, match, shard, policy) or match
    except CannotFuse as refusal:
        match = dataclasses.replace(match, products=(f"its weight stays in the kernel: {refusal}",))
    return _with_copies(graph, match, readers)


def with_product_before(graph: Graph, match: Match, shard: costs.Shard) -> Match:
    """Fuses the product that computes a batch norm's x, if there is one. Raises `CannotFuse`."""
    if (matmul := matmul_norm.product_before(match)) is None:
        return match
    x, depth = matmul.result, matmul.x.shape[matmul.axis]
    joined = matmul_norm.with_product(match, matmul)
    if x.shape[-1] < _LEAST_WIDENING * depth:
        raise CannotFuse(f"it pays only with {_LEAST_WIDENING} times as many channels out as in")
    if shard.sharding[-1] or (known_sharding(matmul.x) or [()])[-1]:
        raise CannotFuse("a mesh axis shards its channels")
    size = shard.size // (1 if any(shard.sharding) else auto_devices(x))
    if match.implementation is None:
        if size * x.dtype.itemsize < _CACHED_BYTES:
            raise CannotFuse(
                f"its result is under {_CACHED_BYTES >> 20} MiB a device, so L2 can hold it"
            )
        # One Auto axis shards the batch. A second may well shard the channels.
        mesh = x.aval.sharding.mesh
        if not any(shard.sharding) and sum(mesh.shape[name] > 1 for name in mesh.auto_axes) > 1:
            raise CannotFuse("an Auto mesh axis may shard its channels, unless y has a constraint")
        fill = x.shape[-1] / (WGMMA_M * cdiv(x.shape[-1], WGMMA_M))
        if fill < (_LEAST_FILL if depth <= WGMMA_M else _LEAST_DEEP_FILL):
            raise CannotFuse(f"its channels would leave much of a tile of {WGMMA_M} empty")
    if size // x.shape[-1] % ROW_MULTIPLE:
        raise CannotFuse(f"a device's rows are no multiple of {ROW_MULTIPLE}")
    if reason := costs.why_unsupported(joined, shard):
        raise CannotFuse(reason)
    readers = list(_further_readers(match))
    return matmul_norm.with_product(_with_copies(graph, match, readers), matmul)


def _folded(graph: Graph, match: Match, shard: costs.Shard, policy: Policy) -> Match | None:
    """Folds the weight into the matrices, if only products read y. Raises `CannotFuse`."""
    spec, formula = match.spec, match.spec.options.formula
    ys = {
        x: name for x, name in elementwise.results_of(match).items() if formula[name] == formula.y
    }
    matmuls = _products_that_read(list(ys), spec.axes[-1])
    alone = formula.dropping(set(ys.values()) - {"y"})
    affine = Affine.of(with_formula(spec, alone, spec.options.dtypes, spec.inputs))
    if not matmuls or affine is None or affine.rest.op != "normalise":
        return None
    if len({y.dtype for y in ys}) > 1 or spec.group_size or len(spec.axes) > 1:
        return None
    if policy is not None:
        raise CannotFuse("a checkpoint decides what is saved")
    if (freed := folding.freed_bytes(match, affine)) <= 0:
        return None
    if affine.weight.equals(UNIT) and not affine.bias:
        matmuls, words = [], "the backward pass reads the y that the products save"
    else:
        _check_matrices(match, affine, matmuls, shard, freed)
        _check_transformations(match, affine, matmuls)
        words = f"the weight moves into the {_counted(len(matmuls), 'matrix', 'matrices')} after it"
    folds = tuple(_fold_of(graph, matmul, has_bias=bool(affine.bias)) for matmul in matmuls)
    fields: dict[str, Any] = vars(match) | {"products": (words,)}
    return folding.Folded(**fields, affine=affine, folds=folds)


def _products_that_read(ys: list[Value], axis: int) -> list[Matmul]:
    """Returns the products that contract `axis` of the ys, or none if there is another use."""
    found, reached = list[Matmul](), [(y, axis) for y in ys]
    for value, axis in reached:
        for reader in dict.fromkeys(value.users):
            if reader.call is None and reader.outputs and reader.inputs == [value]:
                if (moved := moved_axis(reader, axis)) is None:
                    return []
                reached.append((reader.outputs[0], moved))
                continue
            terms = terms_of(reader, value)
            if not terms or any(term.axis != axis for term in terms):
                return []
            found += terms
    return found


def _check_matrices(
    match: Match, affine: Affine, matmuls: list[Matmul], shard: costs.Shard, freed: int
) -> None:
    y, parameters = match.y, [parameter_of(matmul.matrix) for matmul in matmuls]
    depth = y.shape[match.spec.axes[0]]
    vector = tuple(depth if axis in match.spec.axes else 1 for axis in range(len(y.shape)))
    if any(p.shape(len(vector)) not in (vector, (1,) * len(vector)) for p in affine.parts):
        raise CannotFuse("its weight or its bias differs from row to row")
    if not all(parameters):
        raise CannotFuse("a matrix is computed or quantised, and is no parameter")
    if any(value and value.dtype != jnp.float32 for value in parameters):
        raise CannotFuse(
            "a matrix is not stored in float32, so its scaled copy would be rounded again"
        )
    if y.dtype == jnp.float16:
        raise CannotFuse("a scaled matrix could leave the range of float16")
    if affine.bias and not all(matmul.bias for matmul in matmuls):
        raise CannotFuse("it has a bias, and a product has none for that to join")
    rows = shard.size // depth // (1 if any(shard.sharding) else auto_devices(y))
    if rows < _ROWS_A_COLUMN * sum(matmul.width for matmul in matmuls):
        raise CannotFuse(
            f"a device has under {_ROWS_A_COLUMN} rows for each column of the matrices"
        )
    # With no cast to fuse into, the scaled matrix is an extra copy. That pays only if an array is
    # really freed.
    is_copied = any(matmul.matrix.dtype == jnp.float32 for matmul in matmuls)
    frees_only_x = freed <= y.bytes and match.spec.options.formula.h is None
    if is_copied and frees_only_x and match.spec.inputs.x.given is not None:
        raise CannotFuse("its input is an argument, which stays in memory")


def _check_transformations(match: Match, affine: Affine, matmuls: list[Matmul]) -> None:
    values = [value for m in matmuls for value in (m.x, m.matrix, m.bias) if value]
    if any(_is_named(value) for value in (match.y, *values)):
        raise CannotFuse("a `checkpoint_name` lies between, and a policy may save that value")
    # A checkpoint may save the unfolded product and add the folded bias to it. A cached `jit` hides
    # the checkpoint from this check.
    if affine.bias and jax.config.values.get("jax_remat3"):
        raise CannotFuse("it has a bias, which a checkpoint could add twice under `JAX_REMAT3`")
    if any(_is_partial(value.aval) for value in values):
        raise CannotFuse("a mesh holds partial sums of a matrix")
    biased = [(m.bias, m.matrix) for m in matmuls if m.bias and affine.bias]
    if any(_varying(a) != _varying(b) for a, b in [(match.spec.inputs.x, match.y), *biased]):
        raise CannotFuse("its operands differ in the axes of `shard_map` over which they vary")
    if match.implementation is not None and any(m.node.is_gpu_only for m in matmuls):
        raise CannotFuse(
            "it has an `implementation` of its own, and the products after it have none"
        )


def _varying(value: Value) -> Any:
    return value.aval.manual_axis_type.varying


def _is_named(value: Value) -> bool:
    return any(mark.name == "name" for user in value.users for own in user.marks for mark in own)


def _is_partial(aval: Any) -> bool:
    return any(
        each.reduced | each.unreduced for each in (aval.sharding.spec, aval.manual_axis_type)
    )


def _fold_of(graph: Graph, matmul: Matmul, *, has_bias: bool) -> folding.Fold:
    wide, casts = before_casts(matmul.matrix)
    # Scale the matrix before its cast, unless a sharding constraint precedes the cast.
    is_plain = wide.dtype == jnp.float32 and len(casts) == 1 and not casts[0].marks[0]
    matrix = folding.Edge(
        wide if is_plain else matmul.matrix, graph.tap(matmul.node, matmul.matrix)
    )
    bias = None
    if has_bias and matmul.adder and matmul.bias:
        # A plain `add` would sum the bias's gradient in 16 bits, and the gradient of the norm's
        # bias now depends on it. So the call does the broadcast.
        aval = (matmul.bias if matmul.adder.call else matmul.result).aval
        bias = folding.Edge(matmul.bias, graph.tap(matmul.adder, matmul.bias, aval))
    return folding.Fold(matmul=matmul, matrix=matrix, bias=bias)


def _with_copies(graph: Graph, match: Match, readers: list[tuple[Value, str, Node]]) -> Match:
    """Gives each reader a copy of its own, so that the backward kernel adds up their cotangents.

    A later reader of an input gets a copy too. No copy is written: see `Match.originals`.
    """
    grown, count = match, 0
    for value, name, reader in readers:
        options = grown.spec.options
        result = options.formula.named().get(name, input_named(name))
        copy = f"{name}_{count}"
        formula, dtypes = Named(**{copy: result}), Named(**{copy: value.dtype})
        spec = with_formula(
            grown.spec, options.formula | formula, options.dtypes | dtypes, grown.spec.inputs
        )
        if costs.why_it_spills(dataclasses.replace(grown, spec=spec)):
            break
        others = {**grown.others, graph.tap(reader, value): copy}
        grown, count = dataclasses.replace(grown, spec=spec, others=others), count + 1
    if not count:
        return match
    words = f"the backward kernel does the {_counted(count, 'add', 'adds')} of cotangents"
    return dataclasses.replace(grown, products=(*match.products, words))


def _further_readers(match: Match) -> Iterator[tuple[Value, str, Node]]:
    """Yields each reader that should get a copy, after the value that it reads and its name."""
    call = match.y.node
    assert call is not None
    for value, name in elementwise.results_of(match).items():
        readers = list(dict.fromkeys(value.users))
        apart = [reader for reader in readers if _writes_cotangent(reader, value)]
        yield from ((value, name, reader) for reader in apart[len(apart) == len(readers) :])
    for name, value in match.spec.inputs.named().items():
        if not names.is_large(value, match.y) or value.aval.weak_type:
            continue
        if value.node and value.node.call and value.node.call.family is match.family:
            continue
        marks = call.marks[call.inputs.index(value)]
        for reader in dict.fromkeys(value.users):
            own = reader.marks[reader.inputs.index(value)]
            is_later = reader.position > call.position and own[: len(marks)] == marks
            if is_later and _writes_cotangent(reader, value):
                yield value, name, reader


def _writes_cotangent(reader: Node, value: Value) -> bool:
    """Whether the reader's cotangent for `value` is materialised anyway, and is no partial sum.

    Products with sharded columns give partial sums, which XLA adds before a single all-reduce.
    """
    if terms := terms_of(reader, value):
        return all(_is_whole(term.result, term.columns) for term in terms)
    if reader.call:
        return any(value is operand for operand in reader.call.spec.inputs.values())
    return reader.name == "add" and all(
        x.shape == value.shape and x.node and not costs.is_fused_by_xla(x.node)
        for x in reader.inputs
        if x is not value
    )


def _is_whole(value: Value, axes: tuple[int, ...]) -> bool:
    found = known_sharding(value)
    return found is not None and not any(found[axis] for axis in axes)


def _counted(count: int, one: str, several: str) -> str:
    return f"{count} {several}" if count > 1 else one
