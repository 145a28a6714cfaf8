import itertools

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor import native
from tests.executor.native.library import Model
from tests.executor.serving.support import randomised


@pytest.fixture(autouse=True, scope="session")
def _native_core():
    if not native.core():
        pytest.skip("the native core is missing")


@pytest.fixture
def exported(tmp_path):
    """Saves a model with random weights that reads all of some features, and opens its native export."""
    numbers = itertools.count()

    def export(features):
        rng, parts, feeds = np.random.default_rng(number := next(numbers)), [], {}
        for output in features.for_prediction().outputs:
            if type := output.type:
                aligned = {"aligned_with": feeds[output.of]} if output.of else {}
                feeds[output.name] = sg.data(
                    output.name, type.shape, type.dtype, lod_level=int(bool(type.sequence)), **aligned
                )
        for feed in feeds.values():
            part = sg.nn.tanh(feed) if feed.dtype == "float32" else sg.nn.embedding(feed % 97, [97, 3])
            parts.append(
                sg.nn.sequence_pool(part, rng.choice(["mean", "max", "last"])) if feed.lod_level else part
            )
        score = sg.nn.sigmoid(
            sg.nn.fc(sg.nn.fc(sg.concat(parts), 5, activation=rng.choice(["relu", "gelu"])), 1)
        )
        folder = tmp_path / f"model-{number}"
        sg.save_inference_model(folder, list(feeds.values()), [score], randomised(), features=features)
        sg.export_inference_model(folder, folder.with_suffix(".native"), to="native")
        return folder, Model(folder.with_suffix(".native"))

    return export
