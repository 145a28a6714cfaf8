"""The task of ranking each query's titles."""

import math

from slotgraph.executor.data.features.fit.fitting import Fit
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.graph.program import Variable
from slotgraph.jobs.features import columns
from slotgraph.jobs.settings.schema import Settings, refuse
from slotgraph.jobs.tasks.click import Task


class MatchingTask(Task):
    """Its rows have two texts, which share a table of words, and are compared within groups."""

    takes_target_means = False
    most_examples = math.inf

    def check(self, settings: Settings) -> None:
        super().check(settings)
        problems = {
            (
                f"{settings.source.name} serves a click model, as its only training data"
            ): settings.source.is_stream,
            "`negatives_kept` corrects a probability, and a matching model's score is not one": (
                settings.negatives_kept < 1
            ),
        }
        refuse(problems)

    def _adjust(self, settings: Settings, features: columns.Features, spec: FeatureSpec) -> None:
        if settings.tables or len(features) != 2:
            return super()._adjust(settings, features, spec)
        # Short texts that repeat look like categories. Lists of ids stay as they are.
        if any(feature["kind"] != "sequence" for feature in features.values()):
            features |= {name: {"name": name, "kind": "text"} for name in features}
        columns.share_tables(features, {"words": list(features)})

    def feature_spec(self, settings: Settings, *, needs_label: bool = True) -> FeatureSpec:
        spec = super().feature_spec(settings, needs_label=needs_label)
        group = spec.group or next(iter(spec.features[0].sources), None)  # the rows that have the same query
        refuse({"a matching model ranks the titles of each query; name their group with --group": not group})
        return FeatureSpec.of(spec.to_json() | {"group": group})

    def check_labels(self, fit: Fit, source: RawSource) -> None:
        """Allows a log of nothing but clicks, whose negatives are the other queries' titles."""
        super().check_labels(fit._replace(one_class=[each for each in fit.one_class if not each[1]]), source)

    def compared_within(self, plan: Settings, spec: FeatureSpec) -> str | None:
        return spec.group_name

    def _click(self, label: Variable | None) -> None:
        """Gives growing tables no clicks to count, since pairs have no label."""
