"""Each model against its paper's equations, written out for one example at a time."""

import itertools

import numpy as np
import pytest
from scipy.special import expit, logsumexp, softmax

import slotgraph as sg
from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.datasets.pairs import draw_pairs
from slotgraph.models import ctr, simnet
from slotgraph.models.inputs import Field, Inputs, Objective
from tests.graph.test_ops import recurrence
from tests.support import dataset_of, random_lists, reference, started, state


def single(name, rows, table=None):
    return Field(sg.data(name, [-1, 1], "int64"), rows, table or name)


def tasks(*names):
    return [Objective(sg.data(name, [-1, 1])) for name in names]


@pytest.mark.parametrize(("name", "low", "high"), [("lr", 0.45, 0.55), ("fm", 0.98, 1), ("deepfm", 0.98, 1)])
def test_a_pure_interaction_needs_factors(name, low, high, program):
    """The click is the parity of two ids, so that neither says anything alone."""
    rng = np.random.default_rng(0)
    a, b, noise = rng.integers(20, size=(3, 24_000))
    columns = {"a": a, "b": b, "noise": noise, "click": (a + b) % 2}
    inputs = Inputs([single(field, 20) for field in ("a", "b", "noise")], [], tasks("click"))
    outputs = ctr.MODELS[name](inputs)
    sg.metrics.auc(outputs.scores["click"], inputs.task.label)
    sg.optimizer.Adagrad(0.05).minimize(outputs.loss)
    executor = started()
    executor.train_from_dataset(
        program, dataset_of({key: column[:20_000] for key, column in columns.items()}, 128)
    )
    held_out = dataset_of({key: column[20_000:] for key, column in columns.items()}, 1000)
    assert low <= executor.infer_from_dataset(program, held_out)["auc"] <= high


def evaluated(program, feed):
    """Every value of the test clone under random weights, and those weights."""
    started()
    rng, weights = np.random.default_rng(1), state()
    for name, value in weights.items():
        if value.dtype == np.float32 and not ("dice" in name and name.endswith((".w", ".b"))):
            weights[name] = rng.normal(0, 0.4, value.shape) + 2 * name.endswith("variance")
    return reference(program.clone(for_test=True).graph, feed, weights), weights


class Example:
    """A user, a candidate item, a weighted history of items, and two dense values."""

    def __init__(self, w, user, item, history, x, values):
        self.w, self.x, self.values = w, x, values
        self.ids = {"user": user, "item": item, "history": history}

    def looked_up(self, purpose):
        users, items = self.w[f"{purpose}.user"], self.w[f"{purpose}.items"]
        return (
            users[self.ids["user"]],
            items[self.ids["item"]],
            items[self.ids["history"]] * self.values[:, None],
        )

    def fields(self):
        user, item, history = self.looked_up("factors")
        return [user, item, history.sum(0)]

    def joined(self):
        return np.concatenate([*self.fields(), self.x])

    def matrix(self):
        return np.array([*self.fields(), *(self.w["factors_dense"] * self.x[:, None])])

    def layer(self, name, x):
        return x @ self.w[f"{name}.w"] + self.w.get(f"{name}.b", 0)

    def relu(self, name, x, depth=2):
        for number in range(depth):
            x = self.layer(f"{name}_{number}", x).clip(0)
        return x

    def lr(self):
        return (
            self.w["bias"] + sum(map(np.sum, self.looked_up("linear"))) + self.layer("linear_dense", self.x)
        )

    def fm(self):
        user, item, history = self.looked_up("factors")
        vectors = [user, item, *history, *self.matrix()[3:]]
        return self.lr() + sum(first @ second for first, second in itertools.combinations(vectors, 2))

    def wide_deep(self):
        return self.lr() + self.layer("head", self.relu("deep", self.joined()))

    def deepfm(self):
        return self.fm() + self.layer("head", self.relu("deep", self.joined()))

    def dcn_v2(self, rank, structure):
        first = x = self.joined()
        for depth in range(2):
            matrix = self.w[f"cross_{depth}.w"]
            matrix = self.w[f"project_{depth}.w"] @ matrix if rank else matrix
            x = first * (x @ matrix + self.w[f"cross_{depth}.b"]) + x
        return self.layer(
            "head", self.relu("deep", x) if structure == "stacked" else np.append(x, self.relu("deep", first))
        )

    def xdeepfm(self, maps):
        first = x = self.matrix()
        pooled = []
        for depth, size in enumerate(maps):
            x = np.einsum(
                "ijh,id,jd->hd", self.w[f"cin_{depth}.w"].reshape(len(x), len(first), size), x, first
            )
            pooled.append(x.sum(1))
        return self.lr() + self.layer("head", np.concatenate([*pooled, self.relu("deep", first.ravel())]))

    def autoint(self, heads, head_dim):
        x = self.matrix()
        for depth in range(2):
            parts = (self.layer(f"attention_{depth}_{part}", x) for part in ("query", "key", "value"))
            each = zip(*(np.hsplit(part, heads) for part in parts), strict=True)
            attended = np.hstack([softmax(query @ key.T, 1) @ value for query, key, value in each])
            x = (attended + self.layer(f"attention_{depth}_residual", x)).clip(0)
        return self.layer("head", np.append(x, self.relu("deep", self.matrix().ravel())))

    def dlrm(self):
        vectors = np.array([self.relu("bottom", self.x), *self.fields()])
        pairs = (vectors @ vectors.T)[np.tril_indices(4, -1)]
        return self.layer("head", self.relu("deep", np.append(vectors[0], pairs)))

    def dice(self, name, x):
        p = expit((x - self.w[f"{name}.mean"]) / np.sqrt(self.w[f"{name}.variance"] + 1e-8))
        return p * x + (1 - p) * self.w[f"{name}.slope"] * x

    def din(self, pooling):
        user, item, history = self.looked_up("factors")
        interest = np.zeros(3)
        for past in history:
            weight = 1
            if pooling == "attention":
                u, v = past / np.linalg.norm(past), item / np.linalg.norm(item)
                hidden = self.layer("attention_history_hidden", np.concatenate([u, v, 3 * u * v])).clip(0)
                weight = self.layer("attention_history_weight", hidden)
            interest += weight * past
        x = np.concatenate([user, item, self.x, interest])
        for depth in range(2):
            x = self.dice(f"dice_{depth}", self.layer(f"deep_{depth}", x))
        return self.layer("head", x)

    def mmoe(self):
        experts = np.array([self.relu(f"expert_{number}", self.joined()) for number in range(4)])
        mixed = {
            task: softmax(self.layer(f"gate_{task}", self.joined())) @ experts for task in ("click", "buy")
        }
        return [
            expit(self.layer(f"head_{task}", self.relu(f"tower_{task}", x, 1))) for task, x in mixed.items()
        ]

    def ffm(self):
        vectors = self.matrix().reshape(5, 5, 3)
        return self.lr() + sum(vectors[i, j] @ vectors[j, i] for i, j in itertools.combinations(range(5), 2))

    def fibinet(self):
        fields = np.array(self.fields())
        weights = 2 * expit(self.layer("excite", self.layer("squeeze", fields.mean(1)).clip(0)))
        pairs = [
            (own[i] @ self.w[name][i]) * own[j]
            for name, own in (("bilinear", fields), ("excited_bilinear", fields * weights[:, None]))
            for i, j in itertools.combinations(range(3), 2)
        ]
        return self.lr() + self.layer("head", self.relu("deep", np.concatenate([*pairs, self.x])))

    def layer_norm(self, name, x, epsilon=1e-5):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return standard * self.w[f"{name}.w"] + self.w[f"{name}.b"]

    def masknet(self, structure):
        def block(name, x):
            mask = self.layer(f"{name}_mask", self.layer(f"{name}_aggregate", self.matrix().ravel()).clip(0))
            return self.layer_norm(f"{name}_norm", self.layer(name, x * mask)).clip(0)

        x = self.layer_norm("norm", self.matrix(), 1e-2).ravel()
        first = block("block_0", x)
        x = block("block_1", first) if structure == "serial" else np.append(first, block("block_1", x))
        return self.layer("head", self.relu("deep", x))

    def finalmlp(self, first, second, first_context, heads):
        gate = self.layer("first_gate", self.relu("first_gate", self.fields()[0], 1))
        left = self.relu("first", self.joined() * 2 * expit(gate))
        right = self.relu("second", self.joined() * 2 * expit(self.w["second_gate"]), 1)
        each = zip(np.split(left, heads), self.w["fusion"], np.split(right, heads), strict=True)
        return sum(a @ form @ b for a, form, b in each) + self.layer("head", np.append(left, right))

    def bst(self, max_length, heads):
        (user, item, history), name = self.looked_up("factors"), "transformer_history"
        x = np.array([*history[-max_length:], item])
        x, name = x + self.w[f"{name}_positions"][-len(x) :], f"{name}_0"
        query, key, value = (self.layer(f"{name}_attention.{part}", x) for part in ("query", "key", "value"))
        attended = self.layer(f"{name}_attention.output", softmax(key @ query[-1] / 3**0.5) @ value)
        y = self.layer_norm(f"{name}_attention_norm", x[-1] + attended, 1e-2)
        hidden = self.layer(f"{name}_hidden", y)
        y = self.layer_norm(
            f"{name}_output_norm", y + self.layer(f"{name}_output", np.maximum(hidden, 0.01 * hidden)), 1e-2
        )
        past = history.sum(0)
        alike = past / max(np.linalg.norm(past), 1e-9) * item / np.linalg.norm(item) * 3**0.5
        return self.layer("head", self.relu("deep", np.concatenate([user, item, self.x, y, past, alike])))

    def ple(self):
        shared, paths = self.joined(), dict.fromkeys(("click", "buy"), self.joined())
        for depth in range(2):
            common = [self.relu(f"shared_{depth}_{number}", shared) for number in range(2)]
            own = {task: self.relu(f"expert_{depth}_{task}_0", x) for task, x in paths.items()}
            paths = {
                task: softmax(self.layer(f"gate_{depth}_{task}", x)) @ [*common, own[task]]
                for task, x in paths.items()
            }
            if depth == 0:
                shared = softmax(self.layer("shared_gate_0", shared)) @ [*common, *own.values()]
        return [
            expit(self.layer(f"head_{task}", self.relu(f"tower_{task}", x, 1))) for task, x in paths.items()
        ]

    def esmm(self):
        click, buy = (
            expit(self.layer(f"head_{task}", self.relu(f"tower_{task}", self.joined())))
            for task in ("click", "buy")
        )
        return [click, click * buy, buy]


def click_model(name, labels, **options):
    rng, history = np.random.default_rng(0), sg.data("history", [-1, 1], "int64", lod_level=1)
    weighted = Field(history, 7, "items", sg.data("values", [-1, 1], lod_level=1, aligned_with=history))
    inputs = Inputs(
        [single("user", 5), single("item", 7, "items"), weighted],
        [sg.data("x", [-1, 2])],
        labels,
        sg.data("weight", [-1, 1]),
    )
    sizes = (
        {"dim": 3}
        if name in ("fm", "ffm", "finalmlp")
        else {}
        if name == "lr"
        else {"dim": 3, "hidden": (5, 4)}
    )
    outputs = ctr.MODELS[name](inputs, **sizes, **options)
    feed = {
        "user": rng.integers(5, size=9),
        "item": rng.integers(7, size=9),
        "history": random_lists(rng, 9, 7),
        "x": rng.normal(size=(9, 2)),
    }
    feed["values"] = [rng.normal(size=len(row)) for row in feed["history"]]
    given = {
        "weight": rng.random((9, 1)),
        "click": rng.integers(2, size=(9, 1)),
        "buy": rng.integers(2, size=(9, 1)),
    }
    values, w = evaluated(history.program, feed | given)
    scores = np.hstack([values[score.name] for score in outputs.scores.values()])
    return (
        scores,
        values[outputs.loss.name],
        [Example(w, *each) for each in zip(*feed.values(), strict=True)],
        given,
    )


def logistic_loss(chances, labels, weight):
    return np.mean(weight * -np.log(np.where(labels, chances, 1 - chances)).sum(1, keepdims=True))


CLICK_MODELS = [
    *((name, {}) for name in ("lr", "fm", "ffm", "wide-deep", "deepfm", "dlrm", "fibinet")),
    ("masknet", {"structure": "parallel"}),
    ("masknet", {"structure": "serial"}),
    ("finalmlp", {"first": (5, 4), "second": (6,), "first_context": ("user",), "heads": 2}),
    ("bst", {"max_length": 2, "heads": 1}),
    ("dcn-v2", {"rank": 2, "structure": "parallel"}),
    ("dcn-v2", {"rank": None, "structure": "stacked"}),
    ("xdeepfm", {"maps": (4, 2)}),
    ("autoint", {"heads": 2, "head_dim": 3}),
    ("din", {"pooling": "attention"}),
    ("din", {"pooling": "sum"}),
]


@pytest.mark.parametrize(("name", "options"), CLICK_MODELS)
def test_click_models_follow_their_equations(name, options):
    scores, loss, examples, given = click_model(name, tasks("click"), **options)
    expected = expit([getattr(example, name.replace("-", "_"))(**options) for example in examples])
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert loss == pytest.approx(logistic_loss(expected, given["click"], given["weight"]))


@pytest.mark.parametrize("name", ["mmoe", "ple", "esmm"])
def test_multitask_models_follow_their_equations(name):
    scores, loss, examples, given = click_model(name, tasks("click", "buy"))
    expected = np.array([np.concatenate(getattr(example, name)()) for example in examples])
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    labels = np.hstack([given["click"], given["buy"] * (given["click"] if name == "esmm" else 1)])
    assert loss == pytest.approx(logistic_loss(expected[:, :2], labels, given["weight"]))


def test_esmm_corrects_for_sampled_clicks_but_not_its_conversion_rate():
    click, buy = tasks("click", "buy")
    scores, _, examples, _ = click_model("esmm", [Objective(click.label, negatives_kept=0.1), buy])
    sampled, _, conversion = np.array([np.concatenate(example.esmm()) for example in examples]).T
    true = sampled / (sampled + (1 - sampled) / 0.1)
    np.testing.assert_allclose(scores.T, [true, true * conversion, conversion], atol=1e-6)


def encoded(encoder, words, w, name):
    if encoder == "bow":
        return words.sum(0) / (1 + abs(words.sum(0)))
    if encoder == "cnn":
        padded = np.pad(words, [(1, 1), (0, 0)])
        phrases = [padded[at : at + 3].ravel() @ w[f"{name}.w"] + w[f"{name}.b"] for at in range(len(words))]
        return np.max([np.zeros(5), *phrases], 0)
    return [np.zeros(5), *recurrence(encoder, words[:3], *(w[f"{name}.{part}"] for part in "wub"))][-1]


@pytest.mark.parametrize(
    ("encoder", "options"),
    [
        ("bow", {"loss": "hinge", "margin": 0.3, "shared_tower": True, "title_prior": False}),
        ("bow", {"loss": "softmax", "temperature": 0.5, "shared_tower": False, "title_prior": True}),
        (
            "cnn",
            {
                "loss": "pointwise",
                "temperature": 0.5,
                "shared_tower": True,
                "title_prior": True,
                "filters": 5,
            },
        ),
        (
            "gru",
            {
                "loss": "hinge",
                "margin": 0.3,
                "shared_tower": False,
                "title_prior": True,
                "units": 5,
                "max_length": 3,
            },
        ),
        (
            "lstm",
            {
                "loss": "softmax",
                "temperature": 0.5,
                "shared_tower": True,
                "title_prior": False,
                "units": 5,
                "max_length": 3,
            },
        ),
    ],
)
def test_matching_models_follow_their_equations(encoder, options, program):
    rng = np.random.default_rng(0)
    fields = [Field(sg.data(name, [-1, 1], "int64", lod_level=1), 9, "words") for name in ("query", "title")]
    inputs = Inputs(fields, [], tasks("label"), group=sg.data("group", [-1, 1], "uint64"))
    outputs = simnet.MODELS[f"simnet-{encoder}"](inputs, dim=4, hidden=3, **options)
    feed = {name: random_lists(rng, 6, 9) for name in ("query", "title", "title_negative")}
    label, group = rng.integers(2, size=6), np.array([0, 0, 1, 2, 3, 3])
    values, w = evaluated(program, feed | {"label": label, "group": group})

    def tower(text, side):
        name = "tower" if options["shared_tower"] else f"{side}_tower"
        vector = (
            encoded(encoder, w["embedding.words"][text], w, f"{name}_encoder") @ w[f"{name}.w"]
            + w[f"{name}.b"]
        )
        return vector / np.linalg.norm(vector)

    def score(query, title):
        return tower(query, "query") @ tower(title, "title") + (
            w["prior.words"][title].sum() if options["title_prior"] else 0
        )

    every = np.array([[score(query, title) for title in feed["title"]] for query in feed["query"]])
    better, worse = every.diagonal(), np.array(list(map(score, feed["query"], feed["title_negative"])))
    np.testing.assert_allclose(values[outputs.scores["label"].name].ravel(), better, atol=1e-6)
    if options["loss"] == "hinge":
        expected = (0.3 - better + worse).clip(0).mean()
    elif options["loss"] == "pointwise":
        expected = logistic_loss(expit(2 * (better - w["threshold"]))[:, None], label[:, None], 1)
    else:
        rivals = [[better[i], worse[i], *every[i, group != group[i]]] for i in range(6)]
        expected = np.mean([logsumexp(2 * np.array(scores)) - 2 * scores[0] for scores in rivals])
    assert values[outputs.loss.name] == pytest.approx(expected)


def test_knrm_follows_its_equations(program):
    rng = np.random.default_rng(0)
    fields = [
        Field(sg.data(name, [-1, 1], "int64", lod_level=1), 9, "words", first_known=3)
        for name in ("query", "title")
    ]
    outputs = simnet.knrm(
        Inputs(fields, [], tasks("label")), dim=4, kernels=3, query_length=3, title_length=3
    )
    feed = {name: random_lists(rng, 12, 9) for name in ("query", "title", "title_negative")}
    values, w = evaluated(program, feed | {"label": np.zeros(12)})
    vectors = w["embedding.words"] / np.linalg.norm(w["embedding.words"], axis=1, keepdims=True)

    def score(query, title):
        pooled = np.zeros((2, 4))
        for word in query[:3]:
            cosines = (vectors[title[:3]] @ vectors[word])[:, None]
            near = np.exp(-((cosines - [1, 0.5, -0.5]) ** 2) / (2 * np.array([0.01, 0.5, 0.5]) ** 2))
            counts = np.append(near.sum(0), near[:, 0] @ np.exp(-np.arange(len(near)) / 4))
            pooled += np.outer([1, 1 if word < 3 else np.log(word - 2) / np.log(8)], np.log1p(counts))
        topics = w["query_topic.words"][query].sum(0) @ w["title_topic.words"][title].sum(0)
        return pooled.ravel() @ w["kernels.w"].ravel() + w["prior.words"][title].sum() + topics

    better, worse = (
        np.array(list(map(score, feed["query"], feed[side]))) for side in ("title", "title_negative")
    )
    np.testing.assert_allclose(values[outputs.scores["label"].name].ravel(), better, atol=1e-5)
    assert values[outputs.loss.name] == pytest.approx(np.logaddexp(0, worse - better).mean(), abs=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_pairs_come_from_one_group_and_use_every_candidate(seed):
    rng = np.random.default_rng(seed)
    group, label = rng.integers(20, size=60), rng.choice(3, size=60, p=[0.5, 0.4, 0.1])
    block = Block({"row": np.arange(60), "group": group, "label": label}, 60)
    pairs = draw_pairs(block, "label", "group", {"row": "other"}, seed).columns
    better, worse = pairs["row"], pairs["other"]
    mixed = np.array([len(set(label[group == own])) > 1 for own in group])
    within = group[better] == group[worse]
    assert (label[better] > label[worse])[within].all()
    assert {*better[within], *worse[within]} == set(np.flatnonzero(mixed))
    assert sorted(better[~within]) == np.flatnonzero(~mixed & (label > 0)).tolist()
