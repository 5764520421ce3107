"""One device's share of a call, with the collectives that join it to the others'."""

import jax
from jax import lax

from pallasnorm._replicas import ReplicaGroup
from pallasnorm.transforms._call import Call, Runner
from pallasnorm.transforms._operation import FLOAT32, Result
from pallasnorm.transforms._placement import Placement


def on_each_device(
    call: Call, placement: Placement, run: Runner, *inputs: jax.Array
) -> list[jax.Array]:
    """Runs a call on one device's parts, and adds up over the devices the results that are sums."""
    wanted = call.wanted.values()
    summed_over = [
        placement.axes([labels[axis] for axis in result.summed])
        for result, labels in zip(wanted, call.result_axes(inputs), strict=True)
    ]
    # A sum is rounded once, after the devices' shares have been added.
    in_float32 = [
        Result(FLOAT32.dtype, result.summed) if axes else result
        for result, axes in zip(wanted, summed_over, strict=True)
    ]
    own = call.replace(wanted=call.name_results(in_float32))
    reduced = [label for label in placement.cuts if call.operation.reduces_across(label)]
    if (replicas := ReplicaGroup.over(placement.axes(reduced))).size > 1:
        shares = own.replace(operation=call.operation.across(replicas)).with_collectives(
            inputs, run
        )
    else:
        shares = list(run(own, inputs))
    return [
        lax.psum(share, axes).astype(result.dtype) if axes else share
        for share, result, axes in zip(shares, wanted, summed_over, strict=True)
    ]
