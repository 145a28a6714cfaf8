"""Chooses between the native kernels and plain XLA."""

import jax

from slotgraph.executor import native
from slotgraph.executor.kernels import Kernels
from slotgraph.executor.kernels.cpu import NativeKernels, register_kernels
from slotgraph.executor.kernels.xla import XlaKernels


def choose_kernels(platform: str | None = None) -> Kernels:
    on_cpu = (platform or jax.default_backend()) == "cpu"
    return (
        NativeKernels()
        if on_cpu and native.has_kernels() and register_kernels()
        else XlaKernels(accelerated=not on_cpu)
    )
