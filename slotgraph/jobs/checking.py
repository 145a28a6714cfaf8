"""What `check-data` finds in a job's files."""

import dataclasses

from slotgraph.executor.data.features.fit.fitting import one_class_error, prepare
from slotgraph.executor.data.features.infer.overview import Overview, profile
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.data.files import streams
from slotgraph.jobs.profile import blaming_the_date
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.tasks.click import Task


def check(settings: Settings, spec: FeatureSpec) -> Overview:
    """Describes the training rows; with a validation fraction, all the rows."""
    prepared, reading = prepare(spec, settings.source.raw(spec)), settings.source.reading
    split = Task.split(settings.model_copy(update={"valid_fraction": None}), prepared)
    source, validation = RawSource(settings.train, stored=spec.format, **reading), None
    if split.valid_files:
        others = RawSource(split.valid_files, stored=spec.format, **reading)
        validation = others.extracted(prepared.plan(split.selection.get("period")))
    if settings.source.is_stream:
        streams.stop_keeping(settings.train[0])
    with blaming_the_date(settings, "on one side of"):
        found = profile(prepared.plan(split.train_period), source, settings.valid_fraction, validation)
    for label in () if settings.source.is_stream else spec.labels:
        if label.kind == "binary" and (mean := found.label_means[label.name]) in (0, 1):
            error = one_class_error(label, int(mean), settings.source.raw(spec))
            if label.positive is not None:
                raise error
            found = dataclasses.replace(found, warnings=[*found.warnings, str(error)])
    return found
