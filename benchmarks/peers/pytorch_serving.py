"""`fm` and `deepfm` in PyTorch, with all 52 tables in one, for benchmarks/serving/latency.py.

It runs in PyTorch's environment, reads one JSON request a line, and answers each with one line.
"""

import functools
import json
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from latency import Feed, Timed, requests_of

FIELDS = [f"field{number}" for number in range(26)]


class Model(torch.nn.Module):
    """`fm` or `deepfm`, for inference."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        files = json.loads((folder / "manifest.json").read_text())["arrays"]

        def weight(name: str) -> torch.Tensor:
            return torch.from_numpy(np.load(folder / files[name]))

        tables = [torch.cat([weight(f"factors{at}"), weight(f"linear{at}")], 1) for at in range(len(FIELDS))]
        self.table = torch.nn.Embedding.from_pretrained(torch.cat(tables))
        self.register_buffer("firsts", torch.arange(len(FIELDS)) * len(tables[0]))
        layers: list[torch.nn.Module] = []
        for number in range(4):
            name = f"layer{number}"
            if f"{name}.w" not in files:
                continue
            linear = torch.nn.Linear(*weight(f"{name}.w").shape)
            linear.load_state_dict({"weight": weight(f"{name}.w").T, "bias": weight(f"{name}.b")})
            layers += [linear, torch.nn.ReLU(inplace=True)]
        self.deep = torch.nn.Sequential(*layers[:-1])

    def forward(self, ids: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        factors, linear = self.table(ids + self.firsts).split([16, 1], 2)
        logit = linear.sum(1) + 0.5 * (factors.sum(1).square() - factors.square().sum(1)).sum(1, keepdim=True)
        if len(self.deep):
            logit = logit + self.deep(torch.cat([factors.flatten(1), dense], 1))
        return logit.sigmoid()


NO_DENSE = torch.zeros(0)


def tensors(feed: Feed) -> tuple[torch.Tensor, torch.Tensor]:
    ids = torch.from_numpy(np.concatenate([feed[name] for name in FIELDS], 1))
    return ids, torch.from_numpy(feed["dense"]) if "dense" in feed else NO_DENSE


def run(model: Callable[..., torch.Tensor], threads: int, feed: Feed) -> np.ndarray:
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return model(*tensors(feed)).numpy()


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keep what libraries print out of the answers
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    folder = Path(sys.argv[1])
    examples, model = requests_of(folder), Model(folder / "model").eval()
    sample = tensors({name: column[:8] for name, column in examples.items()})
    forms = {"eager": model, "frozen trace": torch.jit.freeze(torch.jit.trace(model, sample))}
    if int(sys.argv[2]):
        forms["compiled"] = torch.compile(model, dynamic=False, options={"freezing": True})
    configurations = {
        f"{name}, {threads} threads": functools.partial(run, form, threads)
        for name, form in forms.items()
        for threads in {1, os.cpu_count() or 1}
    }
    timed = Timed(examples, configurations)
    for line in sys.stdin:
        print(json.dumps(timed.call(*json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
