"""Users' JAX functions as serialised StableHLO. It may only compute, so a stored one is data, not code."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from slotgraph.executor.system.jax_private import without_tracebacks
from slotgraph.graph.errors import ProgramError

PLATFORMS = ("cpu", "cuda", "tpu")
# How JAX writes a few ordinary operations. Any other custom call would enter native code by its name.
_ARITHMETIC = r"shape_assertion|mhlo\.(?:erf|tan|topk)|stablehlo\.dynamic_(?:top_k|reduce_window)"
_OUTSIDE = re.compile(
    rf"stablehlo\.custom_call(?! @(?:{_ARITHMETIC})\()[^(]*"
    r"|stablehlo\.(?:infeed|outfeed|send|recv)|mhlo\.custom_call"
)


@functools.lru_cache(64)
def _checked(name: str, code: bytes) -> Any:
    exported = jax.export.deserialize(bytearray(code))
    for each in (exported, exported.vjp()):
        if found := _OUTSIDE.search(each.mlir_module()):
            raise ProgramError(
                f"the function {name!r} calls outside itself, which cannot be stored: {found[0]}"
            )
    return exported


def serialized(name: str, function: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> bytes:
    """Serialises a function with its gradient, and checks that it only computes."""
    with without_tracebacks():
        code = bytes(
            jax.export.export(jax.jit(function), platforms=PLATFORMS)(*arguments).serialize(vjp_order=1)
        )
    _checked(name, code)
    return code


def call(name: str, code: bytes, *inputs: Any) -> list[Any]:
    exported = _checked(name, code)
    return list(
        exported.call(*(x.astype(wanted.dtype) for x, wanted in zip(inputs, exported.in_avals, strict=True)))
    )
