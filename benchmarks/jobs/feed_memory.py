"""Peak memory while streaming a small and a large MultiSlot file, each in a process of its own.

    python -m benchmarks.jobs.feed_memory

The files are written to the temporary folder, one at a time.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.jobs.feed_parse import SHAPES, declare, write_file

SHAPE = next(iter(SHAPES))


def stream(path: str, shuffle_buffer: int) -> None:
    import slotgraph as sg

    dataset = sg.QueueDataset()
    dataset.init(1024, declare(sg.data, SHAPE), thread_num=2, shuffle_buffer=shuffle_buffer)
    dataset.set_filelist([path])
    examples = sum(batch.size for batch in dataset)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(examples, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[500, 5000])
    parser.add_argument("--shuffle-buffer", type=int, default=0)
    parser.add_argument("--stream", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stream:
        stream(arguments.stream, arguments.shuffle_buffer)
        return
    print("| File, MB | Examples | Peak resident memory, MB |\n|---|---|---|")
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "part-0")
            written = write_file(path, SHAPE, megabytes)
            command = [
                sys.executable,
                "-m",
                __spec__.name,
                f"--stream={path}",
                f"--shuffle-buffer={arguments.shuffle_buffer}",
            ]
            examples, peak = map(int, subprocess.check_output(command).split())
            if examples != written:
                sys.exit(f"read {examples} examples of {written}")
            print(f"| {path.stat().st_size / 1e6:.0f} | {examples:,} | {peak / 1e6:.0f} |")


if __name__ == "__main__":
    main()
