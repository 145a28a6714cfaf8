"""Times saving and loading a program with many tables."""

import argparse
import tempfile
import time

import slotgraph as sg


def measure(tables: int, rows: int) -> None:
    main, scope = sg.Program(), sg.Scope()
    with sg.program_guard(main, sg.Program()):
        slots = [sg.data(f"field{number}", [-1, 1], "int64") for number in range(tables)]
        vectors = [sg.nn.embedding(slot, [rows, 16]) for slot in slots]
        sg.optimizer.Adagrad(0.1).minimize(sg.mean(sg.nn.fc(sg.concat(vectors), 1)))
    executor = sg.Executor(scope=scope)
    executor.run(main.startup)
    executor.run(main, {slot.name: [1] for slot in slots})
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        sg.save(main, folder, scope=scope)
        saved = time.perf_counter()
        sg.load(main, folder, scope=sg.Scope())
        saving, loading = saved - start, time.perf_counter() - saved
    print(f"{tables:,} tables: save {saving:.1f} s, load {loading:.1f} s, {loading / saving:.2f} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=2000)
    parser.add_argument("--rows", type=int, default=2000)
    arguments = parser.parse_args()
    measure(arguments.tables, arguments.rows)
