"""Files as people and programs really write them give the clean file's result."""

import bz2
import gzip
import lzma

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import slotgraph as sg
from slotgraph.executor.data.features.fit.fitting import fit_features
from slotgraph.executor.data.features.infer.drafting import infer_features
from slotgraph.graph.errors import DataError
from tests.executor.data.support import dataset, read, var, write

TOP = 2**64 - 1
LABELS, IDS, PRICES = [[1], [0], [0], [1]], [[TOP, 0], [], [7], [2**63]], [[0.5], [-2], [1.25], [3]]
VARIABLES = [var("label", "float32"), var("ids", ragged=True), var("price", "float32")]
EXPECTED = {"label": LABELS, "ids": IDS, "price": PRICES}
CSV = f"label,ids,price\n1,{TOP} 0,0.5\n0,,-2\n0,7,1.25\n1,{2**63},3\n"
SAME_EXAMPLES = {
    "csv": CSV,
    "multislot": f"1 1 2 {TOP} 0 1 0.5\n1 0 0 1 -2\n1 0 1 7 1 1.25\n1 1 1 {2**63} 1 3\n",
    "slot": f"label:1 ids:{TOP} price:0.5 ids:0\nlabel:0 price:-2\n"
    f"label:0 ids:7 price:1.25\nlabel:1 ids:{2**63} price:3\n",
}
OTHER_FORMATS = {
    "libsvm": "1 3:0.5 9:1\n0\n1 3:2\n",
    "libffm": "1 0:3:0.5 1:9:1\n0 1:4:1\n",
    "pairs": 'q1\twhat is "it\t北京 is it\t1\nq1\twhat is "it\t"no, it isn\'t\t0\n',
    "criteo": "".join(
        "\t".join([str(y), *["", "4"] * 6, "-1", *["68fd1e64", ""] * 13]) + "\n" for y in (0, 1)
    ),
}


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


REWRITES = {
    "as is": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n  \r\n"),
    "no final newline": lambda text: text[:-1],
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "gz in two members": lambda text: gzip.compress(text.encode()[:9]) + gzip.compress(text.encode()[9:]),
    "zst in two frames": lambda text: zstd(text.encode()[:9]) + zstd(text.encode()[9:]),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("format", SAME_EXAMPLES)
def test_rewritten_files_give_the_same_variables(tmp_path, either_parser, format, rewrite):
    path = write(tmp_path / "a", REWRITES[rewrite](SAME_EXAMPLES[format]))
    assert read(path, use_var=VARIABLES, format=format) == EXPECTED


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("format", OTHER_FORMATS)
def test_rewritten_files_are_detected_and_give_the_same_features(tmp_path, format, rewrite):
    clean = write(tmp_path / "clean", OTHER_FORMATS[format] * 5)
    untidy = write(tmp_path / "untidy", REWRITES[rewrite](OTHER_FORMATS[format] * 5))
    spec = infer_features(clean, format=format)
    assert infer_features(untidy) == spec
    features = fit_features(spec, clean)
    assert read(untidy, features=features) == read(clean, features=features)


ENCODED = {
    "with a mark": ("utf-16", lambda text: text.replace("\n", "\r\n").encode("utf-16")),
    "without a mark": ("utf-16-be", lambda text: text.encode("utf-16-be")),
    "with a mark and a stated order": ("utf-16-le", lambda text: ("\ufeff" + text).encode("utf-16-le")),
    "compressed": ("utf-32", lambda text: lzma.compress(text.encode("utf-32"))),
}


@pytest.mark.parametrize("form", ENCODED)
@pytest.mark.parametrize("format", SAME_EXAMPLES | OTHER_FORMATS)
def test_an_encoding_is_stated_and_never_guessed(tmp_path, format, form):
    encoding, encode = ENCODED[form]
    text = (SAME_EXAMPLES | OTHER_FORMATS)[format] * (1 if format in SAME_EXAMPLES else 5)
    clean, encoded = write(tmp_path / "clean", text), write(tmp_path / "encoded", encode(text))
    for unstated in (None, format):
        with pytest.raises(DataError, match=r"encoded:1: .*not UTF-8 text; .*--format csv,encoding="):
            infer_features(encoded, format=unstated)
    stated = f"{format},encoding={encoding}"
    if format in SAME_EXAMPLES:
        assert read(encoded, use_var=VARIABLES, format=stated) == EXPECTED
    else:
        features = fit_features(infer_features(encoded, format=stated), encoded)
        assert features.spec.features == infer_features(clean).features
        assert read(encoded, features=features) == read(
            clean, features=features, format=f"{format},encoding=utf-8"
        )


def test_a_stated_encoding_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(DataError, match="marked as UTF-8, not cp1252"):
        infer_features(write(tmp_path / "a", CSV.encode("utf-8-sig")), format="csv,encoding=cp1252")
    with pytest.raises(DataError, match=r"is not utf-16 text .*utf-16-le"):
        infer_features(write(tmp_path / "a", CSV.encode("utf-16-le")), format="csv,encoding=utf-16")


def each_cell(change, text=CSV):
    return "".join(",".join(map(change, line.split(","))) + "\n" for line in text.splitlines())


TABLES = {
    "semicolons with decimal commas": CSV.replace(",", ";").replace(".", ","),
    "tabs": CSV.replace(",", "\t"),
    "quoted cells": each_cell(lambda cell: f'"{cell}"'),
    "spaces around quoted cells": each_cell(lambda cell: f' "{cell}" '),
    "a title": "Clicks, by day\n\n" + CSV,
    "a padded title": "Clicks,,\n,,\n" + CSV + ",,\n",
    "an empty record": CSV + ",,\n",
    "a separator hint": "sep=;\n" + CSV.replace(",", ";"),
    "header case": CSV.replace("label,ids,price", "Label, IDS ,Price"),
    "reordered": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CSV.splitlines()),
    "an index column": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CSV.splitlines())),
    "a note that spans lines": CSV.replace("\n", ',"a ""b"",\n' + "c" * 99 + '"\n').replace(
        '"a ""b"",\n' + "c" * 99 + '"', "note", 1
    ),
    "an inch mark": CSV.replace("\n", ',5" disk\n'),
    "a delimiter after each row": CSV.replace("\n", ",\n").replace("price,", "price"),
    "NA": CSV.replace("0,,", "0,NA,"),
    "a printed list": CSV.replace(",7,", ",[7],").replace("0,,", "0,[],"),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_from_spreadsheets_give_the_same_variables(tmp_path, tiny_chunks, name):
    assert read(write(tmp_path / "a.csv", TABLES[name]), use_var=VARIABLES, format="csv") == EXPECTED


@pytest.mark.parametrize(
    "name", ["a title", "a padded title", "a separator hint", "semicolons with decimal commas"]
)
def test_the_header_is_found_without_knowing_any_name(tmp_path, name):
    spec = infer_features(write(tmp_path / "a.csv", TABLES[name]))
    assert str(spec) == str(infer_features(write(tmp_path / "b.csv", CSV)))


@pytest.mark.parametrize("spelling", ["0 1", "-1 +1", "0.0 1.0", "false true", "FALSE True"])
@pytest.mark.parametrize(
    ("format", "header", "line"),
    [
        ("csv", "label,x\n", "{},3\n"),
        ("libsvm", "", "{} 3:1\n"),
        ("slot", "", "label:{} x:3\n"),
        ("multislot", "", "1 {} 1 3\n"),
    ],
)
def test_labels_in_any_spelling(tmp_path, spelling, format, header, line):
    path = write(tmp_path / "a", header + "".join(map(line.format, spelling.split())))
    features = fit_features(infer_features(path, format=format), path)
    assert read(path, features=features)[features.spec.labels[0].name] == [[0], [1]]


def test_missing_cells_in_any_spelling(tmp_path):
    path = write(
        tmp_path / "a.csv",
        "label,n,c\n1,2.5,x\n" + "".join(f"0,{m},{m}\n" for m in ["", "NA", "null", "NaN"]),
    )
    spec = {
        "features": [
            {"name": "n", "kind": "numeric", "buckets": [2]},
            {"name": "c", "kind": "categorical", "min_count": 1},
        ]
    }
    assert read(path, features=fit_features(spec, path)) == {name: [[2], [0], [0], [0], [0]] for name in "nc"}


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("format", SAME_EXAMPLES)
def test_a_folder_with_markers_hidden_and_empty_files(tmp_path, format, threads):
    for name in ["_SUCCESS", ".part-1.crc", "_temporary/part-0", ".git/config"]:
        write(tmp_path / name, "not data")
    for name, content in {
        "part-1": SAME_EXAMPLES[format],
        "part-2": "",
        "part-3.gz": gzip.compress(b""),
    }.items():
        write(tmp_path / name, content)
    source = dataset(tmp_path, use_var=VARIABLES, format=format, thread_num=threads)
    assert [batch.size for batch in source] == [3, 1]
    assert read(tmp_path / "*", use_var=VARIABLES, format=format) == EXPECTED


def test_files_come_in_natural_order(tmp_path):
    for day in (10, 2, 1):
        write(tmp_path / f"day_{day}/part [0]", f"1 {day}\n")
    assert read(tmp_path, use_var=[var("day")]) == {"day": [[1], [2], [10]]}
    assert read([tmp_path / "day_2/part [0]", tmp_path / "day_1*"], use_var=[var("day")]) == {
        "day": [[2], [1], [10]]
    }


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd])
@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_fsspec_urls(tmp_path, format, compress):
    sink = pa.BufferOutputStream()
    ids = pa.array(IDS, pa.list_(pa.uint64()))
    pq.write_table(pa.table({"label": [True, False, False, True], "ids": ids, "price": PRICES}), sink)
    folder = f"memory://{tmp_path.name}"
    for name, content in {
        "_SUCCESS": b"x",
        "a": CSV.encode() if format == "csv" else bytes(sink.getvalue()),
    }.items():
        with fsspec.open(f"{folder}/{name}", "wb") as file:
            file.write(compress(content))
    for url in (folder, f"{folder}/*", f"{folder}/a"):
        assert read(url, use_var=VARIABLES, format=format) == EXPECTED


def test_a_formats_options_may_follow_its_name(tmp_path):
    path = write(tmp_path / "a", "3,x\n")
    assert read(path, use_var=[var("n")], format="csv,delimiter=,,header=false,columns=n,m") == {"n": [[3]]}


@pytest.mark.parametrize(
    ("content", "option", "format", "expected"),
    [
        ("n;m\n1,234;1\n", "decimal", {"name": "csv", "decimal": ","}, 1.234),
        ("n;m\n1.234;1\n", "decimal", {"name": "csv", "decimal": ","}, 1234),
        ("n;m\n1.5;2,5\n", "decimal", {"name": "csv", "decimal": "."}, 1.5),
        ("3,x\n", "header", {"name": "csv", "header": False, "columns": ["n", "m"]}, 3),
        ('n,m\n3,"x\n', "quoted", {"name": "csv", "quoted": False}, 3),
        ("n,m\n3,é\n".encode("cp1252"), "encoding", {"name": "csv", "encoding": "cp1252"}, 3),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, content, option, format, expected):
    path, variables = write(tmp_path / "a", content), [var("n", "float32")]
    with pytest.raises(DataError, match=f"a:\\d: .*`{option}`"):
        read(path, use_var=variables, format="csv")
    assert read(path, use_var=variables, format=format)["n"] == [[pytest.approx(expected)]]


@pytest.mark.parametrize("cells", ['"1,234.5",-2', "1'234.5,\N{MINUS SIGN}2", "1 234,5;-2", "1.234,5;-2,0"])
def test_numbers_as_spreadsheets_display_them(tmp_path, cells):
    path = write(tmp_path / "a", ("a;b\n" if ";" in cells else "a,b\n") + cells)
    found = read(path, use_var=[var(name, "float32") for name in "ab"], format="csv")
    assert found == {"a": [[1234.5]], "b": [[-2]]}


@pytest.mark.parametrize(
    ("cell", "message"),
    [('"{},500"', "'1,500' has a comma; set the format's `decimal`"), ("${}.50", "not a finite")],
)
def test_formatted_amounts_do_not_pass_for_categories(tmp_path, cell, message):
    path = write(tmp_path / "a", "label,x\n" + "".join(f"1,{cell.format(n)}\n" for n in range(1, 30)))
    with pytest.raises(DataError, match=f"a:2: column 'x': .*{message}"):
        fit_features(infer_features(path), path)


@pytest.mark.parametrize(("mark", "decimal"), [(" ", ","), ("\N{NARROW NO-BREAK SPACE}", ","), (",", ".")])
def test_grouped_thousands_do_not_pass_for_lists_of_ids(tmp_path, mark, decimal):
    amounts, ids = [12005, 1340250, 7], ["12 105", "7 340 250", "3"]
    rows = [f'1;"{amount:,}";{own}\n'.replace(",", mark) for amount, own in zip(amounts, ids, strict=True)]
    path = write(tmp_path / "a.csv", "label;x;ids\n" + "".join(rows))
    with pytest.raises(DataError, match=r"a.csv:2: .*'12.+005' .*`decimal`"):
        fit_features(infer_features(path), path)
    spec = infer_features(path, format={"name": "csv", "decimal": decimal})
    assert [feature.kind for feature in spec.features] == ["numeric", "sequence"]
    assert read(path, use_var=[var("x", "float32")], format=spec.format)["x"] == [[each] for each in amounts]


def test_an_ambiguous_slot_order_names_the_option(tmp_path):
    path = write(tmp_path / "a", "1:2\n2:1\n")
    with pytest.raises(DataError, match="`order`"):
        read(path, use_var=[var("1", ragged=True)], format="slot")
    assert read(path, use_var=[var("1", ragged=True)], format={"name": "slot", "order": "id:slot"}) == {
        "1": [[], [2]]
    }


def test_a_table_is_told_by_its_header_when_its_cells_have_many_lines(tmp_path):
    note = '"' + "a line of prose\n" * 30 + '"'
    (path := tmp_path / "notes").write_text("note,label\n" + "".join(f"{note},{at % 2}\n" for at in range(4)))
    dataset = sg.InMemoryDataset()
    dataset.init(features=sg.fit_features(sg.infer_features(path), path))
    dataset.set_filelist(path)
    dataset.load_into_memory()
    assert dataset.to_block().columns["label"].ravel().tolist() == [0, 1, 0, 1]
