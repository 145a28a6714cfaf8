"""What the defaults that a job takes from its data cost: an epoch with them, and with the first release's."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import quality_data

import slotgraph as sg
from slotgraph.jobs.data import TrainingData, in_order
from slotgraph.jobs.defaults import chosen_defaults
from slotgraph.jobs.features import target_means
from slotgraph.jobs.fitting import Learned, learn_features
from slotgraph.jobs.run.programs import training_program
from slotgraph.jobs.settings.schema import Job


def epoch_of(job: Job, learned: Learned) -> Callable[[int], float]:
    program = training_program(job, learned.fit.features, learned.pace(job))
    executor = sg.Executor(scope=(scope := sg.Scope()))
    executor.run(program.startup)
    target_means.count(job, learned.fit.features, scope, in_order(job, learned.fit.features, learned.split))
    examples = TrainingData(job, learned.fit.features, learned.split, program.outputs.negatives)

    def epoch(number: int) -> float:
        return executor.train_from_dataset(program.main, examples.epoch(number)).examples_per_second

    return epoch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["lr", "fm", "deepfm"])
    parser.add_argument("--data", type=Path, required=True, help="a folder with criteo/")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for prepare in (quality_data.criteo, quality_data.app_usage):
            settings = prepare(arguments.data, Path(scratch)).job
            for model in arguments.models:
                learned = learn_features(job := Job.of(settings | {"model": model}))
                epochs = [
                    epoch_of(each, learned) for each in (job, job.with_chosen(chosen_defaults(job, learned)))
                ]
                rounds = [[epoch(number) for epoch in epochs] for number in range(arguments.rounds)]
                share = statistics.median(chosen / plain for plain, chosen in rounds)
                print(f"{prepare.__name__}, {model}: {share:.0%} of the speed", flush=True)


if __name__ == "__main__":
    main()
