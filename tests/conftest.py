import contextlib
import logging
import os
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import slotgraph as sg
from slotgraph.executor.system.compilation_cache import enable_compilation_cache

jax.config.update("jax_num_cpu_devices", 8)
# Nearly all of the tests' time is compilation, and this more than halves it. XLA's own passes still run.
_QUICK = ["--xla_backend_optimization_level=0"]
_QUICK += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", " ".join(_QUICK))


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no core is left idle at the end."""
    items.sort(key=lambda item: item.path.name != "test_install.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A CPU can be any number of devices, but a machine has only so many GPUs."""
    try:
        return (yield)
    except sg.ProgramError as error:
        if "gpu devices are needed" in str(error):
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True)
def program():
    """Each test declares into programs of its own, and has a scope of its own."""
    main = sg.Program()
    with sg.program_guard(main, sg.Program()), sg.scope_guard(sg.Scope()):
        yield main


@pytest.fixture(autouse=True, scope="session")
def private_compilation_cache(tmp_path_factory):
    """One for all of the run's processes, many of which compile the same steps."""
    run = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str((run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "cache")
    enable_compilation_cache()


@pytest.fixture(params=["native", "reference"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("SLOTGRAPH_NATIVE", "1" if request.param == "native" else "0")


@pytest.fixture(params=["native", "xla", "reference"])
def engine(request, monkeypatch):
    """What runs a served model: native code, XLA as on an accelerator, or XLA with no native core."""
    monkeypatch.setenv("SLOTGRAPH_NATIVE", "0" if request.param == "reference" else "1")
    monkeypatch.setattr("slotgraph.executor.serving.scorer.has_accelerator", lambda: request.param == "xla")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SLOTGRAPH_DATA"):
        pytest.skip("SLOTGRAPH_DATA does not name a folder of real data")
    return Path(os.environ["SLOTGRAPH_DATA"]).resolve()


@pytest.fixture(scope="session")
def s3_endpoint():
    """An S3 server of the tests' own, on loopback."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """A new bucket, which `s3://` URLs reach from this process and from its children.

    It has the bucket's `url`, and `put`, `get` and `keys`, which go through a `client` that is not fsspec's.
    """
    import boto3

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    environment = {
        "AWS_ENDPOINT_URL": s3_endpoint,
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    client, bucket = boto3.client("s3", endpoint_url=s3_endpoint), f"test-{uuid.uuid4().hex}"
    client.create_bucket(Bucket=bucket)
    return SimpleNamespace(
        url=f"s3://{bucket}",
        bucket=bucket,
        client=client,
        put=lambda key, content: client.put_object(Bucket=bucket, Key=key, Body=content),
        get=lambda key: client.get_object(Bucket=bucket, Key=key)["Body"].read(),
        keys=lambda: [each["Key"] for each in client.list_objects_v2(Bucket=bucket).get("Contents", [])],
    )


@pytest.fixture(scope="session")
def cli():
    """Runs the command line in a new process."""

    def run(*arguments, fails=False, **options):
        command = [sys.executable, "-m", "slotgraph", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        assert (done.returncode != 0) == fails, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def cluster():
    from tests.kafka import Cluster

    with contextlib.closing(Cluster()) as opened:
        yield opened
