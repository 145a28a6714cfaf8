"""What `check-data` finds in a job's files."""

import dataclasses

from slotgraph.executor.data import standard_input
from slotgraph.executor.data.features.fit import one_class_error, prepare
from slotgraph.executor.data.features.profile import Profile, profile
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.jobs import data
from slotgraph.jobs.settings.schema import Job


def check(job: Job, spec: FeatureSpec) -> Profile:
    """Of the training rows; with a validation fraction, of all."""
    prepared = prepare(spec, data.training_source(job, spec))
    split = data.Split.of(job.model_copy(update={"valid_fraction": None, "holdout": False}), prepared)
    source, validation = RawSource(job.train, stored=spec.format, **data.reading(job)), None
    if split.valid_files:
        others = RawSource(split.valid_files, stored=spec.format, **data.reading(job))
        validation = others.extracted(prepared.plan(split.valid_period))
    if job.is_stream:
        standard_input.stop_keeping()
    with data.blaming_the_date(job, "on one side of"):
        found = profile(prepared.plan(split.train_period), source, job.valid_fraction, validation)
    for label in (
        label
        for label in spec.labels
        if found.label_means[label.name] in (0, 1) and label.kind != "class" and not job.is_stream
    ):
        error = one_class_error(label, int(found.label_means[label.name]), data.training_source(job, spec))
        if label.positive is not None:
            raise error
        found = dataclasses.replace(found, warnings=[*found.warnings, str(error)])
    return found
