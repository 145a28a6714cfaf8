"""All that we use of JAX's private APIs. `make test-jax` tries it on each version that we allow."""

import contextlib
import functools
import numbers
import threading
import types
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import clusters, compilation_cache, compiler, config, distributed, xla_bridge
from jaxlib import _jax, xla_client

_patching = threading.Lock()
_SHAPES_IN_A_MESSAGE = 4  # the message of each argument's shape check would list the shapes of them all


def process_count_and_index() -> tuple[int, int]:
    """Returns the number of processes and this one's index.

    JAX's public functions would start the backend before an Executor has said how many devices it wants.
    """
    return distributed.global_state.num_processes, distributed.global_state.process_id


def first_scheduled_address(port: str, *, under_mpirun: bool) -> str:
    """Returns HOST:PORT on the first machine of an srun or mpirun. JAX reads the scheduler's variables."""
    scheduler = clusters.OmpiCluster if under_mpirun else clusters.SlurmCluster
    return scheduler.get_coordinator_address(None, port)


def wait_for_all_processes(name: str, milliseconds: int) -> None:
    """Waits at a barrier on the coordinator, which needs no collective."""
    client: Any = distributed.global_state.client
    client.wait_at_barrier(name, milliseconds)


def post(key: str, value: bytes) -> None:
    """Stores a value with the coordinator. Unlike a collective, any thread may do this at any time."""
    client: Any = distributed.global_state.client
    client.key_value_set_bytes(key, value)


def collect(key: str, milliseconds: int) -> bytes:
    """Waits for a posted value, deletes it from the coordinator, and returns it."""
    client: Any = distributed.global_state.client
    value = client.blocking_key_value_get_bytes(key, milliseconds)
    client.key_value_delete(key)
    return bytes(value)


def keep_collectives_on(host: str) -> None:
    """Makes CPU collectives listen on `host`. By default JAX uses the address of the machine's name."""

    def client() -> Any:
        collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
        return xla_bridge.make_cpu_client(collectives)

    xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)


def synchronous_cpu_device() -> Any:
    """Returns a CPU device whose calls run on the caller's thread, or JAX's usual one if that fails.

    JAX's public API offers this only as a global setting.
    """
    try:
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
        return client.local_devices()[0]
    except (AttributeError, TypeError):
        return jax.local_devices()[0]


def without_tracebacks() -> contextlib.AbstractContextManager[None]:
    """Keeps this machine's paths out of exported programs. Only the global setting is public."""
    limit = getattr(config, "traceback_in_locations_limit", None)
    return contextlib.nullcontext() if limit is None else limit(0)


@contextlib.contextmanager
def exporting_in_linear_time() -> Iterator[None]:
    """Patches JAX for the block, so that an export takes time linear in the number of arguments.

    Unpatched, for each argument it lists all the others, and describes the whole trace in an error that it
    then drops. With thousands of arguments that takes minutes.
    """
    from jax._src.export import shape_poly

    @functools.cache
    def paths(tree: Any) -> list[Any]:
        return jax.tree_util.tree_flatten_with_path(tree.unflatten([0] * tree.num_leaves))[0]

    def named(tree: Any, number: int) -> str:
        return shape_poly.args_kwargs_path_to_str(paths(tree)[number][0])

    def multiplied(left: Any, right: Any) -> Any:
        is_one = [isinstance(each, numbers.Integral) and each == 1 for each in (left, right)]
        return right if is_one[0] else left if is_one[1] else left * right

    solve: Any = vars(shape_poly).get("_solve_dim_equations")

    def solved(*arguments: Any) -> Any:
        return solve(*arguments[:-1], arguments[-1][:_SHAPES_IN_A_MESSAGE])

    quicker = {
        "_cached_pretty_print_dimension_descriptor": named,
        "_evaluate_multiply": multiplied,
        "_solve_dim_equations": solved,
    }
    with _patching, contextlib.ExitStack() as patched:
        for name in quicker.keys() & vars(shape_poly).keys():
            patched.callback(setattr, shape_poly, name, getattr(shape_poly, name))
            setattr(shape_poly, name, quicker[name])
        yield


def cache_from_every_process() -> None:
    """Lets every process write to the compilation cache.

    By default only the first does, so the others would compile their programs again in every run.
    """
    if write := getattr(compiler, "_cache_write", None):
        first = types.SimpleNamespace(global_state=types.SimpleNamespace(process_id=0))
        names = write.__globals__ | {"distributed": first}
        compiler._cache_write = types.FunctionType(write.__code__, names, argdefs=write.__defaults__)


def is_whole_cache_entry(content: bytes) -> bool:
    """Returns whether a compilation cache entry decompresses.

    JAX warns of a damaged entry at every use, and never rewrites it.
    """
    try:
        return bool(compilation_cache.decompress_executable(content))
    except Exception:  # each compression library has errors of its own
        return False
