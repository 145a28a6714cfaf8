"""The fused sum of `x[i, j] * x[j, i]`, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor import native
from slotgraph.executor.kernels import cpu_ops

pytestmark = pytest.mark.skipif(not native.core() or jax.default_backend() != "cpu", reason="a CPU's kernel")


@pytest.mark.parametrize(
    ("examples", "stored", "scaled", "width", "read_again", "parts"),
    [
        (3, [1], 0, 1, None, 1),
        (37, [5, 2], 0, 3, None, 2),
        (300, [20, 1], 6, 4, None, 4),
        (9, [3], 2, 37, None, 3),
        (9, [3], 2, 4, "rows", 2),
        (9, [3], 2, 4, "square", 1),
        (9, [3], 2, 4, "products", None),
    ],
)
def test_values_and_gradients(examples, stored, scaled, width, read_again, parts, monkeypatch):
    rng, size, fused = np.random.default_rng(0), sum(stored) + scaled, []
    run = cpu_ops.mirrored_products
    monkeypatch.setattr(
        cpu_ops, "mirrored_products", lambda op, given: fused.append(len(given)) or run(op, given)
    )
    shapes = {f"part{at}": (examples, count, size * width) for at, count in enumerate(stored)}
    shapes |= {"numbers": (examples, scaled, 1), "shared": (scaled, size * width)} if scaled else {}
    arrays = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    weights, scales = (rng.normal(size=shape).astype(np.float32) for shape in [(size, size, 1), width])

    def model(xp, join, given):
        found = {"rows": given["numbers"] * given["shared"]} if scaled else {}
        rows = [*(given[f"part{at}"] for at in range(len(stored))), *found.values()]
        x = found["square"] = (join(rows, 1) if rows[1:] else rows[0]).reshape([-1, size, size, width])
        found["products"] = x * xp.transpose(x, [0, 2, 1, 3])
        sums = xp.sum(found["products"] * weights, (1, 2))
        return xp.sum(sums * scales) + (xp.sum(xp.abs(found[read_again])) if read_again else 0), sums

    given = {name: sg.data(name, [-1, *shape[1:]]) for name, shape in shapes.items() if name != "shared"}
    feed = {name: arrays[name] for name in given}
    if scaled:
        start = sg.initializer.Assign(arrays["shared"])
        given["shared"] = sg.create_parameter(shapes["shared"], attr=sg.ParamAttr(initializer=start))
    loss, sums = model(sg, sg.concat, given)
    gradients = sg.gradients(loss, list(given.values()))
    (exe := sg.Executor()).run(sg.default_startup_program())
    got = exe.run(feed=feed, fetch_list=[sums, *gradients])

    slopes, wanted = jax.grad(lambda own: model(jnp, jnp.concatenate, own), has_aux=True)(arrays)
    for ours, theirs in zip(got, [wanted, *(slopes[name] for name in given)], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())
    assert set(fused) == {parts} - {None}
