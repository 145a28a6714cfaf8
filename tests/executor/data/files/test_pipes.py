import gzip
import os
import shlex
import signal
import subprocess
import sys
import threading
import time

import pytest

import slotgraph as sg
from slotgraph.executor.data.datasets.in_memory import InMemoryDataset
from slotgraph.executor.data.files import pipes
from slotgraph.executor.data.python.data_generator import MultiSlotDataGenerator, MultiSlotStringDataGenerator
from slotgraph.graph.errors import DataError
from tests.executor.data.support import dataset, read, var, write

READER = """
from slotgraph.executor.data.python.data_generator import MultiSlotDataGenerator

class Reader(MultiSlotDataGenerator):
    def generate_sample(self, line):
        def samples():
            words, click = line.rstrip("\\n").split("\\t")
            yield [("words", [int(word) for word in words.split()]), ("click", [int(click)])]
        return samples

Reader().run_from_stdin()
"""
VARIABLES = [var("words", ragged=True), var("click")]
N = [var("n")]


def python(tmp_path, source):
    return shlex.join([sys.executable, write(tmp_path / "reader.py", source)])


def test_each_file_goes_through_a_reader_script(tmp_path):
    files = [
        write(
            tmp_path / "a; touch injected $(touch injected) 'x",
            f"3 {2**64 - 1}\t1\r\n\r\n\t0".encode("utf-8-sig"),
        ),
        write(tmp_path / "b.gz", gzip.compress(b"5\t1\n")),
    ]
    found = read(files, use_var=VARIABLES, pipe_command=python(tmp_path, READER), thread_num=4)
    assert found == {"words": [[3, 2**64 - 1], [], [5]], "click": [[1], [0], [1]]}
    assert not os.path.exists("injected")


@pytest.mark.parametrize("spool_bytes", [1, pipes.MAX_SPOOL_BYTES])
def test_output_is_in_file_order_however_it_is_held(tmp_path, monkeypatch, spool_bytes):
    monkeypatch.setattr(pipes, "MAX_SPOOL_BYTES", spool_bytes)
    files = [
        write(tmp_path / str(i), "".join(f"{n}\n" for n in range(i * 30_000, (i + 1) * 30_000)))
        for i in range(4)
    ]
    found = read(files, use_var=N, pipe_command="sed 's/^/1 /'", thread_num=3, batch_size=999)
    assert found["n"] == [[n] for n in range(120_000)]


def test_later_commands_run_to_their_end_while_the_first_is_still_going(tmp_path):
    done = tmp_path / "done"
    wait = (
        f"for i in $(seq 400); do [ -e {done} ] && break; sleep 0.05; done; ls {done} >/dev/null && echo 1 0"
    )
    command = f"if grep -q first; then {wait}; else yes 1 1 | head -n 100000; touch {done}; fi"
    files = [write(tmp_path / name, name) for name in ("first", "second")]
    assert (
        read(files, use_var=N, pipe_command=command, thread_num=2, batch_size=9999)["n"]
        == [[0]] + [[1]] * 100_000
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            "printf '1 5\\n1'; echo out of memory >&2; exit 3",
            "exited with status 3 on .*a; its stderr ends:\nout of memory",
        ),
        ("printf '1 5\\n1 6'; kill -9 $$", "was killed by signal 9"),
        ("(echo 1 5; exit 4) | cat", "exited with status 4"),
        ("no-such-reader", "(?s)status 127.*not found"),
        ("true", "no examples in pipe_command's output for .*a"),
        ("echo 1 5; echo loading", "pipe_command's output for .*a:2: slot 'n': 'loading' is not a count"),
    ],
)
def test_a_failing_command_is_reported(tmp_path, command, message):
    with pytest.raises(DataError, match=message):
        read(write(tmp_path / "a", "x\n" * 100_000), use_var=N, pipe_command=command)


def test_a_reader_script_names_the_raw_line_that_broke_it(tmp_path):
    with pytest.raises(DataError, match=r"(?s)ValueError.*while reading line 2: '4 x"):
        read(
            write(tmp_path / "a", "3\t1\n4 x\t0\n"), use_var=VARIABLES, pipe_command=python(tmp_path, READER)
        )


def test_the_stderr_of_a_good_command_is_passed_on(tmp_path, capsys):
    read(write(tmp_path / "a", "1 1\n"), use_var=N, pipe_command="cat; echo 3 rows dropped >&2")
    assert capsys.readouterr().err == "3 rows dropped\n"


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


class Sleepers:
    """Commands that each leave a grandchild asleep, and note its process id."""

    def __init__(self, folder):
        self._ids = folder / "ids"
        self._ids.touch()
        self.files = [write(folder / name, "") for name in "ab"]

    def command(self, then):
        both_started = f"until [ $(wc -l < {self._ids}) -ge 2 ]; do sleep 0.01; done"
        return f"sleep 120 & echo $! >> {self._ids}; {both_started}; {then}"

    def started(self):
        return len(self._ids.read_text().split()) == 2

    def gone(self):
        ids = ",".join(self._ids.read_text().split())
        states = subprocess.run(
            ["ps", "-o", "stat=", "-p", ids], capture_output=True, text=True
        ).stdout.split()
        return self.started() and all(state.startswith("Z") for state in states)


@pytest.fixture
def sleepers(tmp_path):
    made = Sleepers(tmp_path)
    yield made
    assert eventually(made.gone)


def test_no_child_outlives_an_abandoned_pass(sleepers):
    batches = iter(dataset(sleepers.files, use_var=N, pipe_command=sleepers.command("yes 1 1"), thread_num=2))
    next(batches)
    assert not sleepers.gone()
    del batches


@pytest.mark.parametrize(("then", "message"), [("yes x", "is not a count"), ("exit 3", "status 3")])
def test_no_child_outlives_an_error(sleepers, then, message):
    with pytest.raises(DataError, match=message):
        read(sleepers.files, use_var=N, pipe_command=sleepers.command(then), thread_num=2)


def test_a_waiting_pass_can_be_interrupted_from_another_thread(sleepers):
    source = dataset(sleepers.files, use_var=N, pipe_command=sleepers.command("wait"), thread_num=2)
    threading.Thread(target=lambda: eventually(sleepers.started) and source.interrupt()).start()
    with pytest.raises(DataError, match="killed"):
        list(source)


@pytest.mark.parametrize("started", [True, False], ids=["a step fails", "compiling fails"])
def test_no_child_outlives_a_failed_pass_of_the_executor(sleepers, program, started):
    n, executor = sg.data("n", [-1, 1], "int64"), sg.Executor()
    logs = sg.log(sg.nn.fc(n * 0.0, 1))
    sg.metrics.mean(logs)
    sg.optimizer.SGD(0.1).minimize(sg.mean(logs))
    # After enough lines for a block, the commands go silent.
    command = sleepers.command("yes 1 1 | head -n 600000; wait")
    source = dataset(sleepers.files, use_var=[n], pipe_command=command, thread_num=2, batch_size=50_000)
    if started:
        executor.run(program.startup)
    with pytest.raises(sg.NonFiniteError if started else sg.ProgramError) as held:
        (executor.train_from_dataset if started else executor.infer_from_dataset)(program, source)
    assert eventually(sleepers.gone), held


def test_no_child_outlives_an_abandoned_preload(sleepers):
    source = InMemoryDataset()
    source.init(use_var=N, pipe_command=sleepers.command("wait"), thread_num=2)
    source.set_filelist(sleepers.files)
    source.preload_into_memory()
    assert eventually(sleepers.started)
    source.release_memory()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_its_trainer(sleepers, pytestconfig, how):
    script = (
        "import signal, sys; from tests.executor.data.support import read, var;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "read(sys.argv[2:], use_var=[var('n')], pipe_command=sys.argv[1], thread_num=2)"
    )
    arguments = [sys.executable, "-c", script, sleepers.command("wait"), *sleepers.files]
    with subprocess.Popen(arguments, cwd=pytestconfig.rootpath, stderr=subprocess.DEVNULL) as trainer:
        assert eventually(sleepers.started)
        trainer.send_signal(how)
        assert trainer.wait(20) == -how


def test_the_generator_imports_nothing_heavy():
    script = "import sys, slotgraph.executor.data.python.data_generator; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "jax", "pyarrow", "pydantic", "click"} & set(loaded)


def printed(capsys, samples, base=MultiSlotDataGenerator, **methods):
    generator = type("Reader", (base,), {"generate_sample": lambda self, line: samples, **methods})()
    generator.set_batch(2)
    generator.run_from_memory()
    return capsys.readouterr().out


def test_what_generators_print(capsys):
    samples = [
        [("a", [1926, 8, 17]), ("b", [0.5])],
        None,
        {"a": [], "b": (2,)},
        zip("ab", [[1], [2]], strict=True),
    ]
    assert printed(capsys, samples) == "3 1926 8 17 1 0.5\n0 1 2\n1 1 1 2\n"
    texts = [[("a", [text])] for text in "123"]
    backwards = {"generate_batch": lambda self, batch: lambda: reversed(batch)}
    assert printed(capsys, texts, MultiSlotStringDataGenerator, **backwards) == "1 2\n1 1\n1 3\n"


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"a": [1], "b": [2]}, {"b": [2], "a": [1]}], "but the first had"),
        ([{"a": ["1 2"]}], "slot 'a' has a value that is empty or holds a space"),
        ([{"a": 1}], "a sample is"),
    ],
)
def test_generators_refuse_samples_that_would_be_misread(capsys, samples, message):
    with pytest.raises(DataError, match=message):
        printed(capsys, samples)


DYING = "sh -c 'head -n 5; kill -PIPE $$'"


def examples_through(command, tmp_path):
    files = [tmp_path / "ones", tmp_path / "twos"]
    for value, file in enumerate(files, 1):
        file.write_text(f"1 {value}\n" * 100_000)
    dataset = sg.QueueDataset()
    dataset.init(1000, [sg.data("value", [-1, 1], "int64")], command)
    dataset.set_filelist(files)
    return sum(batch.size for batch in dataset)


@pytest.mark.parametrize("command", [DYING, f"cat | {DYING}", f"{DYING} | cat", f"{DYING} | tr a b | sort"])
def test_a_stage_that_dies_of_sigpipe_is_an_error(command, tmp_path):
    with pytest.raises(sg.DataError, match="died of SIGPIPE"):
        examples_through(command, tmp_path)


@pytest.mark.parametrize(
    ("command", "examples", "warns"),
    [
        ("cat | head -n 7", 14, False),
        ("cat | LC_ALL=C tr '|' ';' | /usr/bin/env head -n 7 | cat", 14, True),
        ("cat|cat|head -n 7|cat # the first few", 14, False),
        ("cat | sed 7q", 14, True),
        (f"{DYING} | awk 1", 10, True),
        ("grep 2", 100_000, False),
        ("cat | grep -F '1 2' | cat", 100_000, False),
    ],
)
def test_stopping_early_and_matching_nothing_are_no_errors(command, examples, warns, tmp_path, caplog):
    assert examples_through(command, tmp_path) == examples
    assert ("died of SIGPIPE" in caplog.text) == warns


@pytest.mark.parametrize("command", ["grep '['", "false | grep 2", "grep 2; exit 3"])
def test_a_real_failure_beside_grep_is_still_one(command, tmp_path):
    with pytest.raises(sg.DataError, match="exited with status"):
        examples_through(command, tmp_path)
