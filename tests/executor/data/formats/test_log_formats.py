"""Archives, and the formats of other tools."""

import io
import json
import tarfile
import zipfile

import pyarrow as pa
import pytest

import slotgraph as sg
from tests.executor.data.features.test_real_logs import fitted
from tests.executor.data.support import examples, read, write


def archived(form, members):
    file = io.BytesIO()
    if form == "lz4":
        with pa.CompressedOutputStream(sink := pa.BufferOutputStream(), "lz4") as stream:
            stream.write(*members.values())
        return sink.getvalue().to_pybytes()
    if form == "zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return file.getvalue()
    with tarfile.open(fileobj=file, mode=f"w:{form.removeprefix('tar')}") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize("form", ["zip", "tar", "targz", "tarxz", "lz4"])
def test_an_archive_of_one_file_is_that_file(tmp_path, form):
    members = {"data/a.csv": b"click,x\n" + b"1,p\n0,q\n" * 900} | (
        {} if form == "lz4" else {"data/._a.csv": b"\0"}
    )
    path = write(tmp_path / "a", whole := archived(form, members))
    assert read(path, features=sg.fit_features(sg.infer_features(path), path))["click"] == [[1], [0]] * 900
    with pytest.raises(sg.DataError, match="truncated or damaged"):
        sg.fit_features(
            sg.infer_features(write(tmp_path / "cut", whole[: min(len(whole) // 2, 3000)])), tmp_path / "cut"
        )
    if form != "lz4":
        with pytest.raises(sg.DataError, match=f"is a {form[:3]} archive of 2 files"):
            sg.infer_features(write(tmp_path / "b", archived(form, members | {"b.csv": b"x"})))


def test_vowpal_wabbit_text(either_parser, tmp_path):
    text = "1 2 'first |user age:0.5 male |ad:2 red big:3\n-1 second|user female | bare\n1 |weight w\n"
    path = write(tmp_path / "a", text * 2)
    spec = sg.infer_features(path).to_json()
    assert (spec["format"]["name"], spec["weight"], spec["id"]) == ("vw", "weight", "tag")
    found = read(path, features=(features := sg.fit_features(spec, path)))
    assert {name: values[:3] for name, values in found.items()} == {
        "label": [[1], [0], [1]],
        "weight": [[2], [1], [1]],
        "tag": [["first"], ["second"], [""]],
        "user": [[2, 3], [4], []],
        "user_weight": [[0.5, 1], [1], []],
        "ad": [[2, 3], [], []],
        "ad_weight": [[2, 6], [], []],
        "features": [[], [2], []],
        "|weight": [[], [], [2]],
    }
    assert read(write(tmp_path / "b", "|user male\n"), features=features.for_prediction())["user"] == [[3]]
    with pytest.raises(sg.DataError, match=r"c:2: the line has no '\|'"):
        read(write(tmp_path / "c", "1 | a\n1 a\n"), features=features)
    assert sg.infer_features(write(tmp_path / "d", "click | site\n1 | a\n0 | b\n")).format.name == "csv"


def test_libsvm_labels_with_weights(either_parser, tmp_path):
    path = write(tmp_path / "a", "1:0.5 3:1 7:2\n0:2 3:1\n1 4:1\n")
    features = sg.fit_features(sg.infer_features(path), path)
    found = read(path, features=features)
    assert (found["label"], found["weight"]) == ([[1], [0], [1]], [[0.5], [2], [1]])
    for lines in ("1:0.5 3:1 7:2\n0:2 3:1\n", "3:1 7:2\n3:1\n"):
        assert read(write(tmp_path / "b", lines), features=features.for_prediction())["features_weight"] == [
            [1, 2],
            [1],
        ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"x": 1', "a:3: the line is not one JSON object"),
        ("[1]", "a:3: the line is JSON, but not an object"),
        ('{"x": 1, "x": 2}', "a:3: the key 'x' is given twice"),
        ('{"x": "\\ud800"}', "a:3: .*surrogate"),
        ('{"x": ' + "[" * 100_000, "a:3: .*nested too deeply"),
        ('{"x": 1} {"x": 2}', "a:3: .*Extra data"),
    ],
    ids=range(6),
)
def test_bad_json_lines_are_named(tmp_path, line, message):
    path = write(tmp_path / "a", '{"x": 1}\n' * 2 + line + "\n")
    with pytest.raises(sg.DataError, match=message):
        fitted(path, {"name": "x", "kind": "categorical"})
    with pytest.raises(sg.DataError, match="has no column 'xx', only x"):
        fitted(write(tmp_path / "b", '{"x": 1}\n'), {"name": "xx", "kind": "categorical"})


def test_nested_json_and_requests_have_dotted_names(either_parser, tmp_path):
    rows = [{"user": {"age": n % 3, "tags": ["a", "b"][: n % 3]}, "click": n % 2} for n in range(30)] + [
        {"click": 0}
    ]
    path = write(tmp_path / "a", "".join(json.dumps(row) + "\n" for row in rows))
    features = sg.fit_features(sg.infer_features(path), path)
    assert [each.name for each in features.spec.features] == ["user.age", "user.tags"]
    assert read(path, features=features) == examples([features.transform(rows).columns])


def test_brackets_inside_json_strings_do_not_count_as_nesting():
    from slotgraph.executor.data.formats.json_lines import _is_modest

    assert not _is_modest(b'{"a": ' + b'["]",' * 5000 + b"1" + b',"["]' * 5000 + b"}")
    assert not _is_modest(b'{"a": "\\\\", "b": "\\"", "c": ' + b"[" * 5000 + b"]" * 5000 + b"}")
    assert _is_modest(b'{"a": "' + b"[" * 5000 + b'"}')
