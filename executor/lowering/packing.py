"""A step's inputs as one array for each device, since every transfer costs more than its bytes."""

import math
from collections.abc import Mapping

import jax
import numpy as np

from slotgraph.graph.plans.buffers import Buffer


def packed_buffer(buffers: Mapping[str, Buffer]) -> Buffer:
    return Buffer((sum(math.prod(buffer.shape) for buffer in buffers.values()),), "int32")


def pack(buffers: Mapping[str, Buffer], inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    arrays = (inputs[name].reshape(-1) for name in buffers)
    return np.concatenate(
        [each.astype(np.int32) if each.dtype == bool else each.view(np.int32) for each in arrays]
    )


def unpack(buffers: Mapping[str, Buffer], packed: jax.Array) -> dict[str, jax.Array]:
    pieces = jax.lax.split(packed, [math.prod(buffer.shape) for buffer in buffers.values()])
    return {
        name: (piece != 0 if dtype == "bool" else piece.view(dtype)).reshape(shape)
        for (name, (shape, dtype)), piece in zip(buffers.items(), pieces, strict=True)
    }
