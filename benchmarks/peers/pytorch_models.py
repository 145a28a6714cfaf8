"""The bundled models in PyTorch, with its fused layers where it has them.

Each is a function of the weights, the looked-up rows and the batch, and gives the loss.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Tensors = dict[str, Tensor]
logistic = functional.binary_cross_entropy_with_logits


class Lookup(NamedTuple):
    """Tables that lie side by side, and the slots that read them. Without slots, each field reads its own."""

    tables: tuple[str, ...]
    slots: tuple[str, ...] = ()
    is_pooled: bool = False


def fc(w: Tensors, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, w[f"{name}.w"].T, w.get(f"{name}.b"))


def mlp(w: Tensors, name: str, x: Tensor) -> Tensor:
    for depth in range(8):
        x = fc(w, f"{name}_{depth}", x).relu() if f"{name}_{depth}.w" in w else x
    return x


def norm(w: Tensors, name: str, x: Tensor, epsilon: float = 1e-5) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], w[f"{name}.w"], w[f"{name}.b"], epsilon)


def unit(x: Tensor) -> Tensor:
    return functional.normalize(x, dim=-1, eps=1e-8)


def linear_term(w: Tensors, weights: Tensor, dense: Tensor) -> Tensor:
    return weights.sum(1) + fc(w, "linear_dense", dense) + w["bias"]


def features(w: Tensors, factors: Tensor, dense: Tensor) -> Tensor:
    return torch.cat([factors, dense[:, :, None] * w["factors_dense"]], 1)


def flat(factors: Tensor, dense: Tensor) -> Tensor:
    return torch.cat([factors.flatten(1), dense], 1)


def lr(w: Tensors, dense: Tensor, weights: Tensor) -> Tensor:
    return linear_term(w, weights, dense)


def fm(w: Tensors, dense: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    x = features(w, factors, dense)
    return linear_term(w, weights, dense) + 0.5 * (x.sum(1).square() - x.square().sum(1)).sum(1, keepdim=True)


def ffm(w: Tensors, dense: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    x = features(w, factors, dense)
    x = x.unflatten(2, (x.shape[1], -1))
    return linear_term(w, weights, dense) + (x * x.transpose(1, 2)).sum(3).triu(1).sum((1, 2))[:, None]


def wide_deep(w: Tensors, dense: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    return linear_term(w, weights, dense) + fc(w, "head", mlp(w, "deep", flat(factors, dense)))


def deepfm(w: Tensors, dense: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    return fm(w, dense, factors, weights) + fc(w, "head", mlp(w, "deep", flat(factors, dense)))


def dcn_v2(w: Tensors, dense: Tensor, factors: Tensor) -> Tensor:
    first = x = flat(factors, dense)
    for depth in range(2):
        x = torch.addcmul(x, first, fc(w, f"cross_{depth}", fc(w, f"project_{depth}", x)))
    return fc(w, "head", torch.cat([x, mlp(w, "deep", first)], 1))


def xdeepfm(w: Tensors, dense: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    x = features(w, factors, dense)
    first = layer = x.transpose(1, 2).contiguous()
    pooled = []
    for depth in range(2):
        layer = fc(w, f"cin_{depth}", (layer[..., None] * first[:, :, None]).flatten(2))
        pooled.append(layer.sum(1))
    return linear_term(w, weights, dense) + fc(
        w, "head", torch.cat([*pooled, mlp(w, "deep", x.flatten(1))], 1)
    )


def attention(query: Tensor, key: Tensor, value: Tensor, **options: object) -> Tensor:
    heads = (each.unflatten(2, (2, -1)).transpose(1, 2) for each in (query, key, value))
    return functional.scaled_dot_product_attention(*heads, **options).transpose(1, 2).flatten(2)


def autoint(w: Tensors, dense: Tensor, factors: Tensor) -> Tensor:
    x = features(w, factors, dense)
    for depth in range(2):
        *parts, residual = (
            fc(w, f"attention_{depth}_{each}", x) for each in ("query", "key", "value", "residual")
        )
        x = (attention(*parts, scale=1.0) + residual).relu()
    return fc(w, "head", x.flatten(1))


def dlrm(w: Tensors, dense: Tensor, factors: Tensor) -> Tensor:
    bottom = mlp(w, "bottom", dense)
    x = torch.cat([bottom[:, None], factors], 1)
    rows, columns = torch.tril_indices(x.shape[1], x.shape[1], -1)
    pairs = (x @ x.transpose(1, 2)).flatten(1).index_select(1, rows * x.shape[1] + columns)
    return fc(w, "head", mlp(w, "deep", torch.cat([bottom, pairs], 1)))


def fibinet(w: Tensors, dense: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    first, second = torch.triu_indices(factors.shape[1], factors.shape[1], 1)
    excited = factors * 2 * fc(w, "excite", fc(w, "squeeze", factors.mean(2)).relu()).sigmoid()[..., None]
    pairs = [
        (torch.einsum("bfd,fde->bfe", x, w[name]).index_select(1, first) * x.index_select(1, second)).flatten(
            1
        )
        for x, name in ((factors, "bilinear"), (excited, "excited_bilinear"))
    ]
    return linear_term(w, weights, dense) + fc(w, "head", mlp(w, "deep", torch.cat([*pairs, dense], 1)))


def masknet(w: Tensors, dense: Tensor, factors: Tensor) -> Tensor:
    x = features(w, factors, dense)
    normalised, blocks = norm(w, "norm", x, 1e-2).flatten(1), []
    for name in ("block_0", "block_1"):
        mask = fc(w, f"{name}_mask", fc(w, f"{name}_aggregate", x.flatten(1)).relu())
        blocks.append(norm(w, f"{name}_norm", fc(w, name, normalised * mask)).relu())
    return fc(w, "head", mlp(w, "deep", torch.cat(blocks, 1)))


def finalmlp(w: Tensors, dense: Tensor, factors: Tensor) -> Tensor:
    x = flat(factors, dense)
    left, right = (mlp(w, name, x * (2 * w[f"{name}_gate"].sigmoid())) for name in ("first", "second"))
    mapped = torch.einsum("bhi,hij->bhj", left.unflatten(1, (4, -1)), w["fusion"]).flatten(1)
    return (mapped * right).sum(1, keepdim=True) + fc(w, "head", torch.cat([left, right], 1))


def on_fields(model: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def loss(w: Tensors, batch: Tensors, *rows: Tensor) -> Tensor:
        return logistic(model(w, batch["dense"], *rows), batch["label"])

    return loss


LABELS = ("label", "second_label")


def mixture(w: Tensors, name: str, x: Tensor, opinions: list[Tensor]) -> Tensor:
    return (torch.stack(opinions, 1) * fc(w, name, x).softmax(1)[..., None]).sum(1)


def tower(w: Tensors, label: str, x: Tensor) -> Tensor:
    return fc(w, f"head_{label}", mlp(w, f"tower_{label}", x))


def mmoe(w: Tensors, batch: Tensors, factors: Tensor) -> Tensor:
    x = flat(factors, batch["dense"])
    opinions = [mlp(w, f"expert_{number}", x) for number in range(4)]
    return sum(
        logistic(tower(w, each, mixture(w, f"gate_{each}", x, opinions)), batch[each]) for each in LABELS
    )


def ple(w: Tensors, batch: Tensors, factors: Tensor) -> Tensor:
    paths = dict.fromkeys(LABELS, shared := flat(factors, batch["dense"]))
    for depth in range(2):
        common = [mlp(w, f"shared_{depth}_{number}", shared) for number in range(2)]
        own = {label: mlp(w, f"expert_{depth}_{label}_0", x) for label, x in paths.items()}
        if not depth:
            shared = mixture(w, "shared_gate_0", shared, [*common, *own.values()])
        paths = {
            label: mixture(w, f"gate_{depth}_{label}", x, [*common, own[label]]) for label, x in paths.items()
        }
    return sum(logistic(tower(w, label, x), batch[label]) for label, x in paths.items())


def esmm(w: Tensors, batch: Tensors, factors: Tensor) -> Tensor:
    x = flat(factors, batch["dense"])
    clicks, converts = (tower(w, label, x).sigmoid() for label in LABELS)
    both = functional.binary_cross_entropy(clicks * converts, batch["label"] * batch["second_label"])
    return functional.binary_cross_entropy(clicks, batch["label"]) + both


def din(w: Tensors, batch: Tensors, user: Tensor, items: Tensor) -> Tensor:
    item, history = items.split([1, items.shape[1] - 1], 1)
    past, candidate = unit(history), unit(item).expand_as(history)
    evidence = torch.cat([past, candidate, past * candidate * history.shape[2]], 2)
    weights = fc(w, "attention_history_weight", fc(w, "attention_history_hidden", evidence).relu())
    x = torch.cat([user[:, 0], item[:, 0], (history * weights).sum(1)], 1)
    for depth in range(2):
        x = fc(w, f"deep_{depth}", x)
        gate = functional.batch_norm(x, None, None, training=True, eps=1e-8).sigmoid()
        x = x * (gate + (1 - gate) * w[f"dice_{depth}.slope"])
    return logistic(fc(w, "head", x), batch["label"])


def bst(w: Tensors, batch: Tensors, user: Tensor, items: Tensor) -> Tensor:
    item, history = items.split([1, items.shape[1] - 1], 1)
    places = (batch["history"] >= 0).sum(1, keepdim=True) + torch.arange(-10, 1)
    latest = history.gather(1, places[:, :-1, None].clamp(0).expand(-1, -1, history.shape[2]))
    x, name = torch.cat([latest, item], 1) + w["transformer_history_positions"], "transformer_history_0"
    query, past = x[:, -1:], history.sum(1)
    parts = (
        fc(w, f"{name}_attention.{part}", each)
        for part, each in {"query": query, "key": x, "value": x}.items()
    )
    attended = fc(w, f"{name}_attention.output", attention(*parts, attn_mask=(places >= 0)[:, None, None]))
    x = norm(w, f"{name}_attention_norm", query + attended, 1e-2)
    changed = fc(w, f"{name}_output", functional.leaky_relu(fc(w, f"{name}_hidden", x)))
    x = norm(w, f"{name}_output_norm", x + changed, 1e-2)[:, 0]
    x = torch.cat([user[:, 0], item[:, 0], x, past, unit(past) * unit(item[:, 0]) * math.sqrt(x.shape[1])], 1)
    return logistic(fc(w, "head", mlp(w, "deep", x)), batch["label"])


TEXTS = ("query", "title", "title_negative")


def bow(w: Tensors, words: Tensor, is_word: Tensor) -> Tensor:
    return functional.softsign(words[:, 0])


def cnn(w: Tensors, words: Tensor, is_word: Tensor) -> Tensor:
    filters = w["tower_encoder.w"].unflatten(0, (3, -1)).permute(2, 1, 0)
    phrases = functional.conv1d(words.transpose(1, 2), filters, w["tower_encoder.b"], padding=1)
    return (phrases.relu() * is_word[:, None]).amax(2)


def recurrent(cell: Callable[..., tuple[Tensor, ...]], order: list[int], *operands: Tensor) -> Tensor:
    """Runs a GRU or an LSTM on padded sequences, since packed ones miss the fused kernel.

    `order` lists our gates in PyTorch's order.
    """
    w, words, is_word = operands
    gates = (w[f"tower_encoder.{name}"].t().chunk(len(order)) for name in ("w", "u", "b"))
    weights = [torch.cat([each[at] for at in order]) for each in gates]
    first = words.new_zeros(1, len(words), weights[1].shape[1])
    state = (first, first) if cell is torch.lstm else first
    outputs = cell(words, state, [*weights, torch.zeros_like(weights[2])], True, 1, 0.0, True, False, True)[0]
    return outputs.gather(1, (is_word.sum(1) - 1)[:, None, None].expand(-1, 1, outputs.shape[2]))[:, 0]


def simnet(
    encode: Callable[..., Tensor], w: Tensors, batch: Tensors, words: Tensor, priors: Tensor
) -> Tensor:
    sizes = [1 if encode is bow else batch[text].shape[1] for text in TEXTS]
    query, better, worse = (
        unit(fc(w, "tower", encode(w, own, batch[text] >= 0)))
        for text, own in zip(TEXTS, words.split(sizes, 1), strict=True)
    )
    return (0.1 - (query * (better - worse)).sum(1) - priors[:, 0, 0] + priors[:, 1, 0]).relu().mean()


def knrm(
    w: Tensors, batch: Tensors, words: Tensor, asked_topic: Tensor, topics: Tensor, priors: Tensor
) -> Tensor:
    asked, *titles = unit(words).split([batch[text].shape[1] for text in TEXTS], 1)
    centres, widths = torch.tensor([[1.0], [0.5], [-0.5]]), torch.tensor([[0.01], [0.5], [0.5]])
    scores = (asked_topic * topics).sum(2) + priors[..., 0]

    def matches(offered: Tensor, is_word: Tensor) -> Tensor:
        cosines = (asked @ offered.transpose(1, 2))[:, :, None]
        nearness = (-0.5 * ((cosines - centres) / widths).square()).exp() * is_word[:, None, None]
        early = nearness[:, :, 0] @ (-torch.arange(offered.shape[1]) / 4).exp()
        counts = torch.cat([nearness.sum(3), early[..., None]], 2).log1p()
        return fc(w, "kernels", (counts * (batch["query"] >= 0)[..., None]).sum(1).repeat(1, 2))[:, 0]

    better, worse = (matches(own, batch[text] >= 0) for text, own in zip(TEXTS[1:], titles, strict=True))
    return functional.softplus(worse + scores[:, 1] - better - scores[:, 0]).mean()


FACTORS, BOTH = [Lookup(("factors",))], [Lookup(("factors", "linear"))]
BEHAVIOUR = [Lookup(("factors.user",), ("user",)), Lookup(("factors.item",), ("item", "history"))]
WORDS, PRIORS = Lookup(("embedding.words",), TEXTS), Lookup(("prior.words",), TEXTS[1:], True)
TOPICS = [
    Lookup(("query_topic.words",), TEXTS[:1], True),
    Lookup(("title_topic.words", "prior.words"), TEXTS[1:], True),
]
MODELS: dict[str, tuple[Callable[..., Tensor], list[Lookup]]] = {
    "lr": (on_fields(lr), [Lookup(("linear",))]),
    **{
        each.__name__.replace("_", "-"): (on_fields(each), BOTH)
        for each in (fm, ffm, wide_deep, deepfm, xdeepfm, fibinet)
    },
    **{
        each.__name__.replace("_", "-"): (on_fields(each), FACTORS)
        for each in (dcn_v2, autoint, dlrm, masknet, finalmlp)
    },
    **{each.__name__: (each, FACTORS) for each in (mmoe, ple, esmm)},
    **{each.__name__: (each, BEHAVIOUR) for each in (din, bst)},
    "simnet-bow": (partial(simnet, bow), [WORDS._replace(is_pooled=True), PRIORS]),
    "simnet-cnn": (partial(simnet, cnn), [WORDS, PRIORS]),
    "simnet-gru": (partial(simnet, partial(recurrent, torch.gru, [1, 0, 2])), [WORDS, PRIORS]),
    "simnet-lstm": (partial(simnet, partial(recurrent, torch.lstm, [0, 2, 3, 1])), [WORDS, PRIORS]),
    "knrm": (knrm, [WORDS, *TOPICS]),
}
