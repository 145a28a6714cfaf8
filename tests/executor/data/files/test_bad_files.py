"""Bad input gets an error that says where and why, and is skipped only on request."""

import gzip
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from slotgraph.executor.data.datasets.dataset import QueueDataset
from slotgraph.executor.data.features.fit.fitting import fit_features
from slotgraph.executor.data.features.infer.drafting import infer_features
from slotgraph.executor.data.files import chunks
from slotgraph.graph.errors import DataError
from tests.executor.data.support import dataset, examples, read, var, write

VARIABLES = [var("label", "float32"), var("ids", ragged=True), var("price", "float32")]
SPEC = {
    "labels": ["label"],
    "features": [
        {"name": "ids", "kind": "sequence", "encoding": "raw"},
        {"name": "price", "kind": "numeric"},
    ],
}
GOOD = {
    "multislot": "1 1 2 5 6 1 0.5\n",
    "csv": "1,5 6,0.5\n",
    "slot": "label:1 ids:5 price:0.5\n",
    "libsvm": "1 5:0.5\n",
    "libffm": "1 0:5:0.5\n",
    "pairs": "q\ta b\tc d\t1\n",
}
HUGE = str(2**64)


def options_for(format, tmp_path):
    if format == "multislot":
        return {"use_var": VARIABLES}
    if format in ("csv", "slot"):
        return {"features": SPEC, "format": format}
    good = write(tmp_path / "good", GOOD[format])
    return {"features": fit_features(infer_features(good, format=format), good)}


@pytest.mark.parametrize(
    ("format", "line", "message"),
    [
        ("multislot", "1 z 0 1 0", "slot 'label': 'z' is not a finite number"),
        ("multislot", "1 nan 0 1 0", "slot 'label': 'nan' is not a finite number"),
        ("multislot", "1 1 0", "too few slots: the line ends after 2 of 3, before 'price'"),
        ("multislot", "1 1 0 1 0 1 9", "too many slots: '1' follows the last of 3, 'price'"),
        ("multislot", "1 1 9 5 1 0", "slot 'ids': the count '9' is larger than the 3 values that follow"),
        ("multislot", f"1 1 {HUGE} 5", f"slot 'ids': the count '{HUGE}' is larger than"),
        ("multislot", "1 1 -1 5 1 0", "slot 'ids': '-1' is not a count"),
        ("multislot", "2 1 1 0 1 0", "slot 'label': the count '2' is not 1"),
        ("multislot", "1 1 0 1 1e39", "slot 'price': '1e39' overflows float32"),
        ("multislot", f"1 1 1 {HUGE} 1 0", f"slot 'ids': '{HUGE}' is over 2**64-1"),
        ("multislot", "1 1 1 5.5 1 0", "slot 'ids': '5.5' is not a whole number"),
        ("csv", "z,5,1", "column 'label': 'z' is not a label"),
        ("csv", "nan,5,1", "column 'label': 'nan' is not a label"),
        ("csv", "2,5,1", "column 'label': '2' is not a label"),
        ("csv", ",5,1", "column 'label': an empty value is not a label"),
        ("csv", "1,5", "too few columns, 2 instead of 3: the line ends with '5', before 'price'"),
        ("csv", "1,5,1,9", "too many columns, 4 instead of 3: '9' follows the last, 'price'"),
        ("csv", "1,5,1e39", "column 'price': '1e39' overflows float32"),
        ("csv", "1,5,inf", "column 'price': 'inf' is not a finite number"),
        ("csv", f"1,5 {HUGE},1", f"column 'ids': '{HUGE}' is over 2**64-1"),
        ("slot", "label:z ids:5", "slot 'label': 'z' is not a label"),
        ("slot", "ids:5", "slot 'label': an empty value is not a label"),
        ("slot", "label:1 label:0", "slot 'label' has 2 values, where one is expected"),
        ("slot", "label:1 ids", "'ids' is not of the form slot:id"),
        ("libsvm", "nan 5:1", "slot 'label': 'nan' is not a label"),
        ("libsvm", f"1 {HUGE}:1", f"slot 'features': '{HUGE}' is over 2**64-1"),
        ("libsvm", "1 5:1e39", "slot 'features_value': '1e39' overflows float32"),
        ("libsvm", "1 5:nan", "slot 'features_value': 'nan' is not a number"),
        ("libffm", "1 0:5", "'0:5' is not of the form field:index:value"),
        ("libffm", "1 0:x:1", "slot 'field_0': 'x' is not a whole number"),
        ("pairs", "q\ta\t1", "too few columns, 3 instead of 4"),
    ],
)
def test_a_bad_line_is_named_or_skipped(tmp_path, tiny_chunks, either_parser, format, line, message):
    start = "label,ids,price\n" if format == "csv" else "\n"
    path = write(tmp_path / "a", start + GOOD[format] * 20 + "\n" + line + "\n" + GOOD[format] * 9)
    options = options_for(format, tmp_path)
    with pytest.raises(DataError, match="^" + re.escape(f"{path}:23: {message}")):
        read(path, thread_num=2, **options)
    source = dataset(path, max_bad_lines=1, **options)
    assert examples(source) == read(write(tmp_path / "b", start + GOOD[format] * 29), **options)
    assert (source.summary.examples, source.summary.skipped_lines) == (29, 1)
    assert source.summary.first_skipped.startswith(f"{path}:23: {message}")


def test_skipping_is_bounded_across_files(tmp_path):
    files = [write(tmp_path / name, GOOD["multislot"] + "x\ny\n") for name in "ab"]
    assert len(read(files, use_var=VARIABLES, max_bad_lines=4)["label"]) == 2
    with pytest.raises(DataError, match=r"more than max_bad_lines=3 lines are bad, among them .*b:2"):
        read(files, use_var=VARIABLES, max_bad_lines=3)


def test_the_earliest_bad_line_is_reported_and_each_counts_once(tmp_path):
    path = write(tmp_path / "a", "label,ids,price\n1,5,x\nz,y,x\n1,5\n1,5,1\n")
    source = dataset(path, features=SPEC, max_bad_lines=3)
    assert examples(source)["price"] == [[1]]
    assert source.summary.skipped_lines == 3
    assert source.summary.first_skipped.startswith(f"{path}:2: column 'price'")


def test_a_stray_quote_does_not_swallow_rows(tmp_path):
    path = write(tmp_path / "a", 'label,ids,price,note\n1,5,1,"a\n1,6,1,b\n1,7,1,"c"\n')
    with pytest.raises(DataError, match="a:2: a quote is never closed"):
        read(path, features=SPEC)


def test_three_classes_are_not_merged_into_two(tmp_path):
    with pytest.raises(DataError, match=r"a:4: .*'-1' makes three classes"):
        read(write(tmp_path / "a", "label,ids,price\n0,,\n0,,\n-1,,\n1,,\n"), features=SPEC)


def test_negative_and_huge_ids_are_never_wrapped(tmp_path, either_parser):
    negative, huge = write(tmp_path / "a", "1 -1\n"), write(tmp_path / "b", f"1 {2**63}\n")
    assert read(negative, use_var=[var("x")]) == {"x": [[-1]]}
    with pytest.raises(DataError, match="a:1: slot 'x': '-1' is negative"):
        read(negative, use_var=[var("x", "uint64")])
    for files in ([negative, huge], write(tmp_path / "c", f"1 -1\n1 {2**63}\n")):
        with pytest.raises(DataError, match=r"'x' .*no 64-bit type fits"):
            read(files, use_var=[var("x")])


@pytest.mark.parametrize("pipe_command", [None, "cat -"])
@pytest.mark.parametrize("compress", [gzip.compress, lambda data: pa.compress(data, "zstd", asbytes=True)])
def test_a_truncated_archive(tmp_path, compress, pipe_command):
    whole = compress("".join(f"1 {i * i}\n" for i in range(50_000)).encode())
    path = write(tmp_path / "a.gz", whole[: len(whole) * 2 // 3])
    with pytest.raises(DataError, match=r"a.gz, which may be truncated"):
        read(path, use_var=[var("x")], pipe_command=pipe_command, batch_size=1000)


def test_parquet_errors_name_the_row(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(
        pa.table({"label": [1, 0, 1], "ids": [[1]] * 3, "price": [1, 2, 1e39]}), path, row_group_size=2
    )
    with pytest.raises(DataError, match=r"a.parquet, row 3: column 'price': '1e\+39' overflows"):
        read(path, features=SPEC)
    with pytest.raises(DataError, match=r"cannot read .*b as Parquet"):
        read(write(tmp_path / "b", path.read_bytes()[:-20]), features=SPEC)


def test_paths_that_give_nothing(tmp_path):
    write(tmp_path / "done/_SUCCESS", "")
    for name, message in [
        ("x*", "matches no data file"),
        ("x", "does not exist"),
        ("done", "holds no data files"),
    ]:
        with pytest.raises(DataError, match=re.escape(f"{tmp_path / name} {message}")):
            QueueDataset().set_filelist([tmp_path / name])


@pytest.mark.parametrize(
    ("format", "content"), [("multislot", ""), ("multislot", "\n \n"), ("csv", "label,ids,price")]
)
def test_a_pass_with_no_examples(tmp_path, format, content):
    with pytest.raises(DataError, match=r"there are no examples in .*a$"):
        read(write(tmp_path / "a", content), use_var=VARIABLES, format=format)


def test_a_missing_column_gets_the_nearest_name(tmp_path):
    with pytest.raises(
        DataError, match="a has no column 'price', only label, ids, prize; did you mean 'prize'"
    ):
        read(write(tmp_path / "a", "label,ids,prize\n1,2,3\n"), features=SPEC)


def test_binary_data_is_not_read_as_text(tmp_path):
    with pytest.raises(DataError, match="a:2: the line has a zero byte"):
        read(write(tmp_path / "a", b"1 1\n" + b"\0" * 100), use_var=[var("x")])


@pytest.mark.parametrize("before", ["", "1 1\\n"])
def test_an_endless_line_is_refused(tmp_path, before):
    with pytest.raises(
        DataError, match=f":{2 if before else 1}: the line is longer than the limit of 33,554,432"
    ):
        read(
            write(tmp_path / "a", ""),
            use_var=[var("x")],
            pipe_command=f"printf '{before}'; yes 1 | tr -d '\\n'",
        )


@pytest.mark.parametrize(
    ("format", "start", "item"), [("multislot", "{} ", "7 "), ("slot", "", "x:7 "), ("csv", "x\n", "7 ")]
)
def test_the_limit_on_values_in_an_example(tmp_path, monkeypatch, either_parser, format, start, item):
    monkeypatch.setattr(chunks, "MAX_EXAMPLE_VALUES", 50)
    options = {"use_var": [var("x", ragged=True)], "format": format}
    assert read(write(tmp_path / "a", start.format(50) + item * 50), **options) == {"x": [[7] * 50]}
    with pytest.raises(DataError, match=r"a:\d: .*limit of 50"):
        read(write(tmp_path / "a", start.format(51) + item * 51), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        ({"thread_num": 1.5}, "thread_num"),
        ({"rows": (5, 2)}, "the end of rows"),
        ({"format": "cvs"}, "did you mean 'csv'"),
        ({"format": {"name": "libsvm", "header": True}}, "'libsvm' has no option 'header'"),
        ({"format": {"name": "csv", "delimiter": '"'}}, "no quote or line end"),
        ({"use_var": VARIABLES * 2}, "'label' twice"),
        ({"use_var": [var("price")], "features": SPEC}, r"give 'price' as float32\[batch, 1\]"),
        ({"features": {"features": [{"name": "a", "kind": "categorical"}]}}, "fitted first"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises(DataError, match=message):
        QueueDataset().init(**options)
