"""Run by whole_jobs.py: MODEL FILE ROUNDS. It prints the median rates of a job's later epochs.

The first is from the data cache, as a job reads them, and the second from a shuffled InMemoryDataset.
"""

import statistics
import sys
import tempfile

import slotgraph as sg
from slotgraph.executor.data.columns import Block
from slotgraph.jobs.profile import profile_of
from slotgraph.jobs.resolve import resolve
from slotgraph.jobs.run.starting import begin, new_trainer
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.tasks.choice import task_of

with tempfile.TemporaryDirectory() as out:
    job = Settings.of(
        {"model": sys.argv[1], "train": sys.argv[2], "epochs": 1 + int(sys.argv[3]), "out": out}
    )
    profile = profile_of(job, task := task_of(job))
    start = begin(task, plan := resolve(job, task, profile), profile, executor := new_trainer(job))
program, streamed = start.model.program, start.examples.round
held = sg.InMemoryDataset()  # in the first epoch's order, so that reading it costs nothing
held.init(plan.batch_size)
held.load_into_memory(
    Block.concat([batch.block.slice(batch.start, batch.stop) for batch in streamed(0).batches()])
)
executor.train_from_dataset(program, streamed(0))
rounds = []
for epoch in range(1, int(sys.argv[3]) + 1):
    results = [executor.train_from_dataset(program, each) for each in (streamed(epoch), held)]
    rounds.append([result.examples_per_second for result in results])
print(*map(statistics.median, zip(*rounds, strict=True)))
