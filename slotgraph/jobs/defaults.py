"""The defaults that depend on the data's size and shape. A run stores them, and resumes with what it stored.

A `Job`'s own defaults are what a run gets where none is chosen, as did every run of the first release.
"""

import math
from typing import Any

from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.jobs.features.target_means import countable, label_of
from slotgraph.jobs.fitting import Learned
from slotgraph.jobs.run.continuation import EarlierRun
from slotgraph.jobs.run.programs import training_program
from slotgraph.jobs.settings import optimizing
from slotgraph.jobs.settings.schema import GROWTH_KEYS, Job
from slotgraph.jobs.settings.values import AUTO
from slotgraph.models.defaults import Shape

# A longer log is trained for speed, and seldom gains from a second epoch.
_MOST_EXAMPLES = 500_000
# With fewer, an early epoch's AUC can be as good as any while its probabilities are far off.
_FEW_EXAMPLES = 10_000
_MOST_ROWS = 1 << 22  # of fixed tables, since averages add half to their memory, and validation copies them
_STEPS_IN_AN_EPOCH, _LEAST_BATCH = 64, 16
_REPETITIVE_EXAMPLES, _REPETITIVE_FIELDS, _EXAMPLES_FOR_A_ROW = 100_000, 20, 10
_OPTIMIZERS = ("optimizer", "table_optimizer")
_RATES = {*_OPTIMIZERS, "rate_growth", "schedule"}
_SMOOTHING = {"average", "table_decay"}


def _shape(job: Job, learned: Learned) -> Shape:
    examples, outputs = learned.examples, learned.fit.features.outputs
    ids = [each for each in outputs if each.role == "ids"]
    rows = sum({each.table: each.rows or math.inf for each in ids}.values())
    is_repetitive = (
        examples >= max(_REPETITIVE_EXAMPLES, _EXAMPLES_FOR_A_ROW * rows)
        and 1 < len(ids) <= _REPETITIVE_FIELDS
        and not any(each.role == "dense" or (each.type and each.type.sequence) for each in outputs)
    )
    enough_steps = 1 << max(examples // _STEPS_IN_AN_EPOCH, _LEAST_BATCH).bit_length() - 1
    return Shape(
        examples,
        job.batch_size if "batch_size" in job.stated else min(enough_steps, job.batch_size),
        is_repetitive,
    )


def _of_the_model(job: Job, learned: Learned) -> dict[str, Any]:
    shape = _shape(job, learned)
    asked = getattr(job.model_function, "defaults", None)
    is_large = sum(each.rows or 0 for each in learned.fit.features.outputs) > _MOST_ROWS
    if asked is None or (is_large and not job.retrieves):
        return {"batch_size": shape.batch_size}
    if "batch_size" not in job.stated:
        shape = shape._replace(batch_size=asked(shape).get("batch_size", shape.batch_size))
    settings = {**asked(shape), "batch_size": shape.batch_size}
    own = {key: value for key, value in settings.items() if not key.startswith("model.")}
    return settings | Job.as_written({"model": job.model, "train": job.train, **own}).model_dump(
        include=set(own)
    )


def _of_a_long_log(job: Job) -> dict[str, Any]:
    """Each geo worker takes a whole batch, since a slice of one would cost it almost as much."""
    copies = current_workers().count if job.sync_every else 1
    return {"batch_size": copies * job.batch_size} if copies > 1 and "batch_size" not in job.stated else {}


def _inherited(job: Job, earlier: EarlierRun, learned: Learned) -> dict[str, Any]:
    """What the earlier weights and their optimizer's state fit. Decay would forget what they have learned."""
    keys = {"numbers", *(_RATES - {"schedule"}), *(f"model.{option}" for option in job.model)}
    kept = keys if hasattr(job.model_function, "defaults") else {"numbers"}
    found = {key: value for key, value in earlier.chosen.items() if key in kept}
    known = countable(learned.fit.features).keys()
    means = job.model_copy(update={"target_means": earlier.chosen.get("target_means", [])}).counted_means
    if means and label_of(learned.fit.features) and job.takes_target_means:
        found["target_means"] = [mean.written for mean in means if known >= set(mean.features)]
    return found


def _with_target_means(job: Job, learned: Learned, chosen: dict[str, Any]) -> dict[str, Any]:
    """The job or its model may ask for them to be chosen."""
    if "target_means" in job.stated:  # noted too, for a job that starts from this one
        return chosen | {"target_means": job.target_means}
    if chosen.get("target_means", job.target_means) != AUTO:
        return chosen
    return chosen | {
        "target_means": learned.target_means() if job.takes_target_means and not job.is_stream else []
    }


def _gives_probabilities(job: Job, learned: Learned) -> bool:
    features = learned.fit.features
    kinds = training_program(job, features, learned.pace(job)).outputs.kinds.values()
    return all(label.kind == "binary" for label in features.spec.labels) and set(kinds) <= {"probability"}


def chosen_defaults(job: Job, learned: Learned, earlier: EarlierRun | None = None) -> dict[str, Any]:
    """For `Job.with_chosen`. None depends on `epochs`, so that a longer run is the same as one continued."""
    is_long = job.is_stream or (learned.examples > _MOST_EXAMPLES and not job.retrieves)
    if earlier:
        chosen = _inherited(job, earlier, learned) | (_of_a_long_log(job) if is_long else {})
    elif is_long:
        return _with_target_means(job, learned, _of_a_long_log(job))
    else:
        chosen = _of_the_model(job, learned)
    chosen = _with_target_means(job, learned, chosen)
    # Rates and smoothing were chosen together, so they are no guide beside a user's own rates.
    if job.stated & _RATES:
        chosen = {key: value for key, value in chosen.items() if key not in _RATES | _SMOOTHING}
    if not _has_tables_to_train(job, learned):
        chosen = {
            key: value for key, value in chosen.items() if key not in ("table_optimizer", "table_decay")
        }
    chosen |= {key: optimizing.with_defaults(key, chosen[key]) for key in _OPTIMIZERS if key in chosen}
    if "schedule" in chosen:
        chosen["schedule"] = optimizing.schedule_with_defaults(chosen["schedule"])
    is_open = not (earlier or job.retrieves or job.metrics or job.stated & _RATES)
    if (
        is_open
        and learned.examples < _FEW_EXAMPLES
        and _gives_probabilities(job.with_chosen(chosen), learned)
    ):
        chosen |= {"stop_on": "log_loss", "min_delta": 0.0005}
    return chosen


def _has_tables_to_train(job: Job, learned: Learned) -> bool:
    tables = {output.table for output in learned.fit.features.outputs if output.role == "ids"}
    return not tables <= {table for table, vectors in job.pretrained.items() if vectors.frozen}


def needs_rehearsal(job: Job, learned: Learned) -> bool:
    """A daily job takes each row once: its weights have seen the like, and its tables count what they see."""
    is_daily = job.init_from or any(getattr(job, key) for key in GROWTH_KEYS)
    is_open = job.epochs is None and not (job.validates or job.is_stream or is_daily)
    return is_open and learned.examples <= _MOST_EXAMPLES
