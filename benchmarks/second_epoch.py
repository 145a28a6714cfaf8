"""Run by whole_jobs.py: MODEL FILE ROUNDS. It prints the median rates of a job's later epochs.

The first is from the data cache, as a job reads them, and the second from a shuffled InMemoryDataset.
"""

import statistics
import sys

import slotgraph as sg
from slotgraph.jobs import data
from slotgraph.jobs.defaults import chosen_defaults
from slotgraph.jobs.fitting import learn_features
from slotgraph.jobs.run.programs import training_program
from slotgraph.jobs.settings.schema import Job

job = Job.of({"model": sys.argv[1], "train": sys.argv[2], "epochs": 1 + int(sys.argv[3])})
learned = learn_features(job)
job, features, split = job.with_chosen(chosen_defaults(job, learned)), learned.fit.features, learned.split
program, executor = training_program(job, features, learned.pace(job)), sg.Executor()
executor.run(program.startup)
streamed, held = data.TrainingData(job, features, split, {}), sg.InMemoryDataset()
held.init(job.batch_size, features=features, **data.reading(job))
held.set_filelist(job.train)
held.load_into_memory()
executor.train_from_dataset(program.main, streamed.epoch(0))
rounds = []
for epoch in range(1, int(sys.argv[3]) + 1):
    held.local_shuffle()
    results = [executor.train_from_dataset(program.main, each) for each in (streamed.epoch(epoch), held)]
    rounds.append([result.examples_per_second for result in results])
print(*map(statistics.median, zip(*rounds, strict=True)))
