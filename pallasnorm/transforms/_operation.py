"""What a family tells the transformations about one of its kernels: an `Operation`."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import jax
import numpy as np

from pallasnorm._operands import Operands, broadcast_shape
from pallasnorm._replicas import ReplicaGroup
from pallasnorm.kernels._target import Target

# XLA puts its own kernels straight into a CUDA graph and ours in as custom calls, which cost more
# to launch. That pays above the first size where one of ours replaces several of XLA's, as in
# training. One for one, a program that is bound by its host takes 20% longer up to the second.
SMALL_ELEMENTS = 1 << 18
SMALL_ELEMENTS_ONE_FOR_ONE = 1 << 23

type Label = int | str | None
"""Names an axis: an int for a batch axis, a str for an operation's own, `None` for size 1."""

type Labels = tuple[Label, ...]


@dataclasses.dataclass(frozen=True)
class Result:
    """A result that is asked for, summed over the axes in `summed`, which stay with size 1."""

    dtype: np.dtype
    summed: tuple[int, ...] = ()


FLOAT32 = Result(np.dtype(np.float32))


def why_symbolic(arrays: Iterable[Any]) -> str | None:
    """`jax.export` can trace with sizes that are not known."""
    for shape in (getattr(x, "shape", ()) for x in arrays):
        if any(map(jax.export.is_symbolic_dim, shape)):
            return f"they are built for fixed sizes, but got the symbolic shape {shape}"
    return None


class Run(Protocol):
    """Runs an operation, and gives the results that are wanted."""

    def __call__[I: Operands[Any], O: Operands[Any]](
        self, operation: "Operation[I, O]", inputs: I, wanted: O
    ) -> O: ...


class Operation[I: Operands[Any], O: Operands[Any]](abc.ABC):
    """A kernel from the record `I` to the record `O`, with the reference that it equals.

    It is like a generalised ufunc. Each array has the same number of leading batch axes, then the
    axes that `axes` names. An axis of size 1 broadcasts. Subclasses are frozen dataclasses.
    """

    options: Any
    """A dataclass with all that is static in the computation."""

    replicas: ReplicaGroup | None = None
    """Set where devices share statistics. Then `with_collectives` runs in place of `launch`."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """What a jaxpr calls it."""

    @abc.abstractmethod
    def axes(self) -> tuple[I, O]:
        """The `Labels` of the trailing axes of every input, and of every result."""

    def fixed_sizes(self) -> Mapping[Label, int]:
        """The sizes of labels that the options set, since no input need have them."""
        return {}

    @abc.abstractmethod
    def kernel(self) -> tuple[Callable[..., O], Callable[..., Iterable[Any]]]:
        """`launch` and `configs`, as functions that take the options first."""

    def launch(self, inputs: I, wanted: O, target: Target, config: Any = None) -> O:
        """Computes the `wanted` shapes on one device. One that is smaller than its labels is a sum.

        The family's rule picks the kernel's config, unless one of `configs` is passed in.
        """
        return self.kernel()[0](self.options, inputs, wanted, target, config)

    def configs(self, inputs: I, wanted: O, target: Target) -> Iterable[Any]:
        """The configs that a tuner should try for this launch."""
        return self.kernel()[1](self.options, inputs, wanted, target)

    @abc.abstractmethod
    def reference(self, inputs: I) -> O:
        """Computes the results in `jax.numpy`, before any sum that `launch` would take."""

    # Limits, on the shapes that one launch gets.

    @abc.abstractmethod
    def counts(self, inputs: I) -> dict[str, int]:
        """How many there are of each thing that the kernel numbers in int32, such as rows."""

    def why_unsupported(self, inputs: I, target: Target) -> str | None:
        """Any other reason why the kernel cannot take these inputs, as in "they take no ..."."""
        return None

    def elements(self, inputs: I) -> int:
        """The size of x, by which a call counts as small."""
        return math.prod(broadcast_shape(inputs))

    @property
    def saves_launches(self) -> bool:
        """Whether XLA takes several launches for it, even with no derivative."""
        return True

    # Sharding. By default, each device can work on its own part of any axis.

    def needs_whole(self, label: Label) -> bool:
        """Whether the kernel needs all of an axis. Then it cannot take a part of it."""
        return False

    def reduces_across(self, label: Label) -> bool:
        """Whether devices that each have part of an axis must share their statistics."""
        return False

    def across(self, replicas: ReplicaGroup) -> "Operation[I, O]":
        """This operation, with statistics that `replicas` share."""
        raise NotImplementedError

    def with_collectives(self, inputs: I, wanted: O, run: Run) -> O:
        """Computes the `wanted` results by launches on each device, with collectives in between."""
        raise NotImplementedError


class Differentiable[I: Operands[Any], O: Operands[Any], S: Operands[Any], G: Operands[Any]](
    Operation[I, O]
):
    """A forward pass that saves the record `S` for a kernel that writes the gradients `G`.

    Each gradient has the name of its input.
    """

    def covers(self, name: str) -> bool:
        """Whether the fused passes give this input's derivative. If not, it is the reference's.

        They must not give one that is always zero: JAX would then no longer skip the backward pass
        of whatever computed that input.
        """
        return name in self.backward().axes()[1].named()

    @abc.abstractmethod
    def backward(self) -> Operation[Any, G]:
        """The fused backward pass."""

    def tangent(self) -> Operation[Any, Any] | None:
        """The kernel for forward mode, if there is one. Otherwise the tangents are XLA's.

        Its records are this operation's, with a field `name + DOT` for the tangent of each input
        that `G` has, and of each result that has a gradient.
        """
        return None

    def needed_results(self) -> O | None:
        """The `Result`s that `save` reads. The caller may not ask for them, or JAX drop them."""
        return None

    @abc.abstractmethod
    def save(self, inputs: I, results: O, wanted: G) -> S:
        """What the backward pass needs for the `wanted` gradients."""

    @abc.abstractmethod
    def backward_inputs(self, saved: S, cotangents: O) -> Operands[jax.Array]:
        """The inputs of `backward`. A cotangent that is zero is absent, but not all of them are."""
