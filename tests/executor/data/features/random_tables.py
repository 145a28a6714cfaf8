"""Random feature specs, with tables of awkward cells for them."""

NUMBERS = [
    "0",
    "1",
    "-1",
    "007",
    " 12 ",
    "3.0",
    "2.50",
    "-0",
    "-0.0",
    ".5",
    "1e3",
    "1e+3",
    "25E-2",
    "16777217",
]
NUMBERS += ["true", "FALSE", "+4", "123456789012", "1e-50", "9007199254740993", "0.1", "-2.5e10"]
MISSING = ["", " ", "NA", "null", "None", "\\N", "nan"]
WORDS = [
    "a",
    "b",
    "05db9164",
    "12e34",
    "68fd1e64",
    "eeeeeeee",
    "1234567e",
    "a long category name",
    "é",
    "日本語",
    "x y",
]
WORDS += [
    "18446744073709551615",
    "18446744073709551616",
    "truest",
    "falsely",
    "  padded  ",
    "1.5.2",
    "-",
    "ÿÿÿÿ",
]
ODD = [
    "1e39",
    "1e16",
    "1,5",
    "1.234,5",
    "1.234",
    "1 000",
    "inf",
    "[",
    "[1",
    "a\x1fb",
    "\v7",
    "x" * 300,
    "-7",
    "\f",
]
TEXTS = ["", "NA", "The null hypothesis", "Is 1e5 TRUE? nan!", "a-b_c  d", "???", "x " * 300, "Crème brûlée"]
WORDS += [
    "2024-03-07",
    "2024-03-07 00:00:00.000",
    "2024-03-07T01:00+01",
    "23:59:50.500",
    "2023-02-29",
    "Привет",
]
WORDS += ["7", "7.0", "7.00", "2.5", "-7.0", "True", "1e-07", "2024-3-7", "2024-03-07 0:00", "unknown"]
ODD += ["{", "{a", "{'a'b}", '{"a\\"b"}', "(a)", "(a,(b)", "set()", "{,}", "{a,\v}", "{'a}"]
ODD += ["e\u0301", "a\xa0b", "\ufeffa", "-inf", "?", "2024-03-07 25:00"]
TIMES = {
    None: [
        "2024-02-29",
        "1969/12/31 23:59:59.9",
        "2000-01-01T00:30:00-03:30",
        "1709855990",
        "1709855990123",
        "2024-3-7 6:03",
        "",
    ],
    "ms": ["-1", "86399999", "2024-12-31 23:00 UTC", "NA"],
    "YYMMDDHH": ["14102100", "99123123", "68010100"],
    "%d.%m.%Y %H:%M": ["07.03.2024 23:59", "31.12.1999 00:00"],
}
PARTS = ["minute", "hour", "weekday", "weekend", "day", "month", "year"]
PYTHON = [
    None,
    0,
    1,
    -3,
    2**54,
    2**63,
    2**64 - 1,
    -(2**63),
    0.5,
    2.0,
    -0.0,
    1e-7,
    1e-4,
    0.00012,
    123456789012.5,
    float("nan"),
    1e15,
    True,
    False,
]
PYTHON_ODD = [2**64, 1e300, float("inf"), 2.0**53, "a\0", "\0", [1], [], [1, 2.5], [None], ["a", "b"], [[1]]]


def pick(rng, options):
    return options[rng.integers(len(options))]


def some(rng, **options):
    return {name: pick(rng, values) for name, values in options.items() if rng.random() < 0.5}


def printed_list(rng, items, separator):
    style = rng.integers(8)
    if style == 0:
        return f"[{pick(rng, [', ', ' ', ',']).join(items)}]"
    if style == 2:
        quote = pick(rng, ["", '"'])
        return "{" + pick(rng, [",", ", "]).join(quote + item + quote for item in items) + "}"
    if style == 3:
        return str(tuple(items))
    return str(list(items)) if style == 1 else separator.join(items)


class Maker:
    """`oddness` is the share of cells that may be refused. `typed` cells may be Python's own values."""

    def __init__(self, rng, rows, oddness, typed):
        self.rng, self.rows, self.oddness, self.typed, self.table = rng, rows, oddness, typed, {}

    def cell(self, pool):
        if self.rng.random() < self.oddness:
            return pick(self.rng, ODD + WORDS + MISSING + PYTHON_ODD * self.typed)
        return pick(self.rng, pool)

    def column(self, pool, typed_pool=PYTHON):
        if self.typed and self.rng.random() < 0.6:
            kind = pick(self.rng, [int, float, bool, object])
            pool = [each for each in typed_pool if kind in (object, type(each)) or each is None] or pool
        return self.add([self.cell(pool) for _ in range(self.rows)])

    def lists(self, pool, lengths, separator):
        if self.typed and self.rng.random() < 0.5:
            pool = pick(self.rng, [pool, [0, 1, 5], [2.0, 0.25]])
            return self.add([[pick(self.rng, pool) for _ in range(n)] or None for n in lengths])
        items = [[str(self.cell(pool)) for _ in range(length)] for length in lengths]
        return self.add([printed_list(self.rng, each, separator) for each in items])

    def add(self, cells):
        self.table[name := f"column {len(self.table)}"] = cells
        return name

    def feature(self, name):
        rng, kind = (
            self.rng,
            pick(self.rng, ["categorical", "sequence", "text", "cross", "numeric", "vector", "time", "tags"]),
        )
        separator = pick(rng, [" ", "|", "::"])
        ids = pick(rng, [some(rng, min_count=[1, 3], unknown_rows=[5], max_size=[3]), {"encoding": "hash"}])
        ids |= some(rng, rows=[2, 1000, 2**40]) if "encoding" in ids else {}
        pool, typed_pool = NUMBERS + MISSING + WORDS, PYTHON
        if kind in ("categorical", "sequence") and rng.random() < 0.2:
            ids, pool, typed_pool = {"encoding": "raw", **some(rng, rows=[13])}, NUMBERS[3:6], [0, 12, 3.0]
        if kind == "categorical":
            options = ids | some(rng, missing=[0, 3]) | ({"at_prediction": 1} if rng.random() < 0.2 else {})
            return {"name": name, "kind": kind, "column": self.column(pool, typed_pool), **options}
        if kind == "cross":
            return {"name": name, "kind": kind, "columns": [self.column(pool) for _ in range(2)], **ids}
        if kind == "time":
            column = self.column(
                TIMES[format := pick(rng, list(TIMES))],
                [1709855990, 1709855990.5, None] * (format in (None, "ms")),
            )
            return {
                "name": name,
                "kind": kind,
                "column": column,
                "format": format,
                "part": pick(rng, PARTS),
                **ids,
            }
        if kind == "tags":
            column = self.lists(["a=0.5", "b", "x=y=2e3", "NA=1"], rng.integers(4, size=self.rows), separator)
            options = {"separator": separator, "weight_separator": "="} | some(rng, log_weights=[True])
            return {"name": name, "kind": "sequence", "column": column, **ids, **options}
        if kind == "text":
            column = self.column(TEXTS[: pick(rng, [-1, -1, None])], [None, True])
            return {"name": name, "kind": kind, "column": column, **ids, **some(rng, max_length=[2])}
        if kind == "sequence":
            lengths = rng.choice([0, 1, 2, 5, 260], self.rows, p=[0.2, 0.3, 0.3, 0.19, 0.01])
            if weighted := rng.random() < 0.4:
                pool = [each for each in pool if each.strip() and " " not in each]
                ids = ids | {"weights": self.lists(["1", "0.5", "-2e3"], lengths, separator)}
            scalars = not weighted and rng.random() < 0.2
            column = self.column(pool, typed_pool) if scalars else self.lists(pool, lengths, separator)
            return {"name": name, "kind": kind, "column": column, "separator": separator, **ids} | some(
                rng, max_length=[1, 3]
            )
        scaling = some(rng, log=[True], standardize=[True])
        if kind == "vector":
            column = self.lists(["1", "2.5", "-1e2", "NA"], rng.choice([0, 3, 3], self.rows), separator)
            return {
                "name": name,
                "kind": "numeric",
                "column": column,
                "width": 3,
                "separator": separator,
                **scaling,
            }
        options = pick(rng, [scaling, {"buckets": 4}, {"buckets": [-1, 0, 2.5]}, {"buckets": []}])
        return {
            "name": name,
            "kind": "numeric",
            "column": self.column(NUMBERS[:-3] + MISSING, PYTHON[:4] + PYTHON[8:-3]),
            **options,
        }

    def label(self):
        kind = self.rng.integers(5)
        if kind == 4:
            return {
                "name": "y",
                "column": self.column(["1", "4", "4.5", "5"], [1, 4, 5.0]),
                "positive": ["<=1", ">4"],
            }
        if kind == 0:
            return {
                "name": "y",
                "column": self.column(["yes", "no", "1.0"], [1, 2, True]),
                "positive": pick(self.rng, [1, ["No", 2]]),
            }
        if kind == 1:
            return {"name": "y", "column": self.column(NUMBERS, [1, -2, 0.5]), "kind": "number"}
        negative = pick(self.rng, [0, -1])
        return {"name": "y", "column": self.column(["1", "true", "YES", str(negative)], [1, negative, 1.0])}


def random_case(rng, *, typed):
    """A spec, and a dict of columns."""
    maker = Maker(rng, pick(rng, [1, 2, 9, 40, 300]), pick(rng, [0, 0, 0, 0.01, 0.1]), typed)
    spec = {
        "features": [maker.feature(f"f{n}") for n in range(rng.integers(1, 4))],
        "labels": [maker.label()],
    }
    roles = {
        "weight": (["0", "2.5"], [0, 2.5]),
        "group": (WORDS, [1, -1]),
        "id": (WORDS + MISSING, PYTHON[:8]),
    }
    spec |= {role: maker.column(*pools) for role, pools in roles.items() if rng.random() < 0.3}
    spec |= some(rng, version=[1, 2, 3], missing=[["a", 12], ["-1", "x y"]])
    if spec.get("version", 3) == 3:
        notations = [dict.fromkeys(maker.table, notation) for notation in ("boolean", "local_time")]
        spec |= some(rng, null_words=[True, False], notations=[{}, *notations])
    ids = [
        each["name"]
        for each in spec["features"]
        if each["kind"] not in ("cross", "numeric") or "buckets" in each
    ]
    if ids and rng.random() < 0.3:
        spec["features"].append(
            {"name": "crossed", "kind": "cross", "features": ids, "columns": [maker.column(WORDS)]}
        )
    maker.column(WORDS)  # which nothing reads
    return spec, maker.table
