"""The flags of a job, which `train` and `tune` share."""

from pathlib import Path
from typing import Any

import click

from slotgraph.cli.column_options import column_options, validation_options, with_options
from slotgraph.cli.common import json_flag

job_options: Any = with_options(
    click.argument(
        "job_file",
        metavar="[JOB.yaml]",
        required=False,
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
    ),
    click.option(
        "--model",
        metavar="NAME",
        help="lr, fm, ffm, wide-deep, deepfm, dcn-v2, xdeepfm, autoint, dlrm, fibinet, masknet, finalmlp, "
        "din, bst, mmoe, ple, esmm, simnet-bow, simnet-cnn, simnet-gru, simnet-lstm, knrm, "
        "two-tower or sasrec; "
        "or your own, as FILE.py:FUNCTION or MODULE:FUNCTION. [default: deepfm, for clicks]",
    ),
    click.option(
        "--loss",
        metavar="NAME",
        help="logistic, focal, pairwise, listwise, softmax, squared, huber or poisson.",
    ),
    click.option("--format", metavar="FORMAT", help="Needed only where the files don't show it."),
    click.option(
        "--train",
        multiple=True,
        metavar="FILE...",
        help="Files, folders or patterns to train on; - for standard input, or kafka://HOST:PORT/TOPIC.",
    ),
    validation_options,
    click.option("--pipe-command", metavar="COMMAND", help="A shell command that each file goes through."),
    click.option("--out", metavar="DIR", help="The model is left in DIR/model."),
    column_options,
    click.option(
        "--position",
        metavar="COLUMN",
        help="Where each item was shown. Its effect is learned apart, and left out of scores.",
    ),
    click.option(
        "--label-delay",
        metavar="DURATION",
        help="How old a label must be before it is known, such as 15m. With --time, it turns counters on.",
    ),
    click.option(
        "--metric",
        "metrics",
        multiple=True,
        metavar="NAME",
        help="Repeat it for several. The first chooses the best epoch.",
    ),
    click.option(
        "--epochs",
        type=int,
        metavar="N",
        help="At most so many. [default: by validation, or by rows that are held out]",
    ),
    click.option("--refit/--no-refit", default=None, help="Train once more, with the validation rows too."),
    click.option("--batch-size", type=int, metavar="N", help="[default: chosen from the data]"),
    click.option("--init-from", metavar="DIR", help="Start from an earlier run's weights and vocabularies."),
    click.option(
        "--devices", type=int, metavar="N", help="Share each batch and the tables among them. [default: 1]"
    ),
    click.option(
        "--sync-every",
        type=int,
        metavar="STEPS",
        help="Under launch: each worker trains a copy, merged this often.",
    ),
    click.option("--checkpoint-every", type=int, metavar="STEPS", help="[default: every 5 minutes]"),
    click.option("--seed", type=int, metavar="N", help="Fixes all randomness. [default: 0]"),
    click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="Any key of a job file, such as model.dim=32.",
    ),
    json_flag,
)
