import csv
import datetime
import decimal
import io

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.delimited import scan_csv


def columns(path, **options):
    return scan_csv(path, **options).to_arrow().to_pydict()


@pytest.mark.parametrize(
    ("cells", "type_", "values"),
    [
        (["9007199254740993", "", "-1"], pa.int64(), [2**53 + 1, None, -1]),
        (["9007199254740993", "0.5"], pa.string(), None),
        (["99999999999999999999", "1"], pa.string(), None),
        (["007", "7"], pa.string(), None),
        (["0x10", "0x11"], pa.string(), None),
        (["nan", "NA", "null", "Nan Li"], pa.string(), None),
        (["1", "NA", "?", "-", "-3", "0"], pa.int64(), [1, None, None, None, -3, 0]),
        (["+4915112345678", "+15551234567"], pa.string(), None),
        (["1.5", "+2.5"], pa.string(), None),
        (["-007", "1"], pa.string(), None),
        (["0.5", "00.5"], pa.string(), None),
        (["1", "2.5", "−1e+3", "Infinity"], pa.float64(), [1, 2.5, -1000, float("inf")]),
        (["0,5", "1.234,25"], pa.float64(), [0.5, 1234.25]),
        (["1,234.5", "2"], pa.float64(), [1234.5, 2]),
        (["TRUE", "false"], pa.bool_(), [True, False]),
        (["2024-01-05", "2024/02/29"], pa.date32(), [datetime.date(2024, 1, 5), datetime.date(2024, 2, 29)]),
        (["01/02/2024", "03/04/2024"], pa.string(), None),
        (["2024-01-05 10:30:00.5"], pa.timestamp("us"), [datetime.datetime(2024, 1, 5, 10, 30, 0, 500000)]),
        (
            ["2024-01-05T10:00:00+02:00"],
            pa.timestamp("us", "UTC"),
            [datetime.datetime(2024, 1, 5, 8, tzinfo=datetime.UTC)],
        ),
    ],
)
def test_inferred_types_keep_every_value(write, cells, type_, values):
    table = scan_csv(write("n;x\n" + "".join(f"{i};{cell}\n" for i, cell in enumerate(cells)))).to_arrow()
    assert table["x"].type == type_
    assert table["x"].to_pylist() == (values or cells)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,2\n3,4\n", {"f0": [1, 3], "f1": [2, 4]}),
        ("# x,y\n1,2\n", {"x": [1], "y": [2]}),
        ("x y\n0,5 2\n1,5 3\n", {"x": [0.5, 1.5], "y": [2, 3]}),
        ("Report, May\n\nx,y,z\n1,2,3\n4,5,6\n", {"x": [1, 4], "y": [2, 5], "z": [3, 6]}),
        (
            "Who,,Size,\na,b,c,d\nx,y,1,2\nx,z,3,4\n",
            {"a": ["x", "x"], "b": ["y", "z"], "c": [1, 3], "d": [2, 4]},
        ),
        (",x,x\n0,1,2\n", {"f0": [0], "x": [1], "x_2": [2]}),
        ("country,2022,2023\nPeru,1,2\n", {"country": ["Peru"], "2022": [1], "2023": [2]}),
        ("name,city\nann,Rome\n", {"name": ["ann"], "city": ["Rome"]}),
        ("ann,Rome\nbob,Rome\n", {"f0": ["ann", "bob"], "f1": ["Rome", "Rome"]}),
        ("city\nNew York\nSan Jose\nRome\n", {"city": ["New York", "San Jose", "Rome"]}),
        ('id,text\n1, "a, b"\n2,"x\n\n# ""y"""\n', {"id": [1, 2], "text": ["a, b", 'x\n\n# "y"']}),
        ('text\n"a, b"\nc\n', {"text": ["a, b", "c"]}),
        ("id,name\n", {"id": [], "name": []}),
        ("ann@x.org\n", {"f0": ["ann@x.org"]}),
        ("ann@x.id\nbob@x.id\n", {"f0": ["ann@x.id", "bob@x.id"]}),
        ("id,http://x.org/town\na,Rome\n", {"id": ["a"], "http://x.org/town": ["Rome"]}),
        ("Mail,Town\nann@x.org,Rome\n", {"Mail": ["ann@x.org"], "Town": ["Rome"]}),
        (
            "Town,Mayor\nRome,A B\nOslo,\nBern,C D\n",
            {"Town": ["Rome", "Oslo", "Bern"], "Mayor": ["A B", None, "C D"]},
        ),
        ("Lee, Ann|4\nRay, Bob|5\n", {"f0": ["Lee, Ann", "Ray, Bob"], "f1": [4, 5]}),
        ("full name\nAnn Lee\nBob Ray\n", {"full name": ["Ann Lee", "Bob Ray"]}),
        ("title\nApollo 11\nGemini 7\n", {"title": ["Apollo 11", "Gemini 7"]}),
        ("token\nthe\n##ing\n#\n%\n", {"token": ["the", "##ing", "#", "%"]}),
        ("tag,n\n#a,1\n# of things,2\n#N/A,3\n", {"tag": ["#a", "# of things", "#N/A"], "n": [1, 2, 3]}),
        ('tags,x\n"1,2",0.5\n"3,4",1.5\n', {"tags": ["1,2", "3,4"], "x": [0.5, 1.5]}),
        ('id,price\n1,"1,234.5"\n2,3\n', {"id": [1, 2], "price": [1234.5, 3]}),
        ("1::Heat, The::A|B\n2::Up::C\n", {"f0": [1, 2], "f1": ["Heat, The", "Up"], "f2": ["A|B", "C"]}),
        ("a,b,,\n1,2\n3,4,,\n", {"a": [1, 3], "b": [2, 4]}),
        ('a,b\n"C:\\dir\\",1\n"x" y,2\n', {"a": ["C:\\dir\\", '"x" y'], "b": [1, 2]}),
    ],
)
def test_layouts(write, text, expected):
    assert columns(write(text, "t.csv"), split_bytes=5) == expected


def test_a_header_that_cannot_be_told_from_a_row_is_asked_about(write):
    path = write("ann,rome\nbob,oslo\n")
    with pytest.raises(DataError, match="header=True or header=False"):
        scan_csv(path)
    assert columns(path, header=False, names=["who", "where"])["who"] == ["ann", "bob"]


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("0,1,2\n5,6,7\n", "line 1.*header=", {"header": True}, {"0": [5], "1": [6], "2": [7]}),
        (
            'id,tags\n1,"1,2"\n',
            "line 2.*decimal=",
            {"types": {"tags": "STRING"}},
            {"id": [1], "tags": ["1,2"]},
        ),
        ('id,x\n1,"1,2"\n', "line 2.*decimal=", {"decimal": ","}, {"id": [1], "x": [1.2]}),
        ('ids\n"101,102,103"\n', "line 2.*STRING", {"types": {"ids": "STRING"}}, {"ids": ["101,102,103"]}),
        ("full name\nAnn Lee\n", "line 1.*delimiter=''", {"delimiter": ""}, {"full name": ["Ann Lee"]}),
        ("a,b\n1,2\n#3,4\n", "line 3.*comments=", {"comments": "#"}, {"a": [1], "b": [2]}),
        ("##ing,3\nthe,4\n", "line 1.*comments=", {"comments": ""}, {"f0": ["##ing", "the"], "f1": [3, 4]}),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(write, text, message, options, expected):
    with pytest.raises(DataError, match=message):
        columns(write(text))
    assert columns(write(text), **options) == expected


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_what_is_skipped_is_counted_at_the_call_and_while_reading(write):
    path = write("a,b\n1,x\n,\n\n# checked\n3,z\n,\n")
    for step in (lambda: scan_csv(path), scan_csv(path).to_arrow):
        with pytest.warns(UserWarning) as told:
            step()
        assert [str(warning.message).partition(": ")[2] for warning in told] == [
            "skipped 2 rows of empty values among 2 rows.",
            "skipped 1 comment among 2 rows.",
        ]
    assert columns(path, keep_empty_rows=True, comments="#") == {
        "a": [1, None, 3, None],
        "b": ["x", None, "z", None],
    }


def test_a_last_column_may_start_empty(write):
    assert columns(write("1,2,\n" * 5000 + "3,4,7\n"))["f2"] == [None] * 5000 + [7]
    assert list(columns(write("1,2,\n" * 5000))) == ["f0", "f1"]
    assert columns(write("1,2,\n"), names=["a", "b", "c"]) == {"a": [1], "b": [2], "c": [None]}


@pytest.mark.parametrize(
    ("first", "late", "message"),
    [
        ("2", '"1,234"', "'1,234' in column 'x' is not a BIGINT"),
        ("0.5", '"1,234"', "'1,234' in column 'x' is not a DOUBLE"),
        ("2", "+3", "'\\+3' in column 'x' is not a BIGINT"),
        ("2", "0x1F", "'0x1F' in column 'x' is not a BIGINT"),
        ("0.5", "9007199254740993", "'9007199254740993' in column 'x' is not a DOUBLE"),
        ("text", r'"a \"b\""', "a quoted value.*escape="),
    ],
)
def test_evidence_after_the_sample_is_an_error(write, first, late, message):
    row = f"{'p' * 500},{first}\n"
    with pytest.raises(DataError, match=f"line 5002: {message}"):
        columns(write("name,x\n" + row * 5000 + f"q,{late}\n"), infer_bytes=1000)


def test_an_empty_value_is_text_where_nulls_does_not_list_it(write):
    assert columns(write("id,text,n\n1,,\n2,?,3\n"), nulls=["?"]) == {
        "id": [1, 2],
        "text": ["", None],
        "n": [None, 3],
    }


CELLS = st.text('ab ,;"\t\n#é', min_size=1, max_size=6).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8), st.sampled_from(",;\t"), st.booleans())
def test_reads_what_the_csv_module_writes(write, rows, delimiter, quote_all):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([("id", "a", "b"), *((i, *row) for i, row in enumerate(rows))])
    found = columns(write(text.getvalue()), split_bytes=16)
    assert list(zip(found["a"], found["b"], strict=True)) == rows


@pytest.mark.parametrize(("late", "type_"), [("0.5", pa.float64()), ("007", pa.string())])
def test_a_late_value_that_contradicts_the_sample_is_reported(write, late, type_):
    path = write("id,x\n" + "1,2\n" * 500 + f"1,{late}\n")
    with pytest.raises(DataError, match=f"line 502: '{late}' in column 'x' is not a BIGINT.*infer_bytes"):
        columns(path, infer_bytes=100, split_bytes=900)
    assert scan_csv(path, infer_bytes=None).to_arrow()["x"].type == type_


def test_a_column_that_starts_null_keeps_its_type(write):
    table = scan_csv(write("id,x\n" + "1,\n" * 500 + "1,5\n"), infer_bytes=100).to_arrow()
    assert table["x"].to_pylist() == [None] * 500 + [5]


def test_a_late_line_break_in_a_value_is_never_cut_silently(write):
    path = write("id,text\n" + f"1,{'a' * 97}\n" * 30_000 + '2,"b\n3,c"\n')
    with pytest.raises(DataError, match=r"line 30002: a quoted value.*split_bytes="):
        columns(path, split_bytes=3_000_000)
    assert columns(path)["text"][-1] == "b\n3,c"


def test_stray_text_among_numbers_is_pointed_out(write):
    with pytest.warns(UserWarning, match="line 4: '#DIV/0!' is not a number, so column 'x'"):
        assert columns(write("id,x\n1,2\n2,3\n3,#DIV/0!\n"))["x"] == ["2", "3", "#DIV/0!"]


def test_declared_types_and_nulls(write):
    path = write("a,b,c\n007,1.25,?\n300.0,2,x\n")
    assert columns(path, types={"a": "INT", "b": "DECIMAL(5, 2)"}, nulls=["?"]) == {
        "a": [7, 300],
        "b": [decimal.Decimal("1.25"), 2],
        "c": [None, "x"],
    }
    with pytest.raises(DataError, match=r"line 3: '300\.0' in column 'a' is not a TINYINT"):
        columns(path, types={"a": "TINYINT"})
    with pytest.raises(UsageError, match="no column 'd'"):
        scan_csv(path, types={"d": "INT"})


def test_files_are_matched_by_column_name(write):
    paths = [write("a,b\n1,2\n", "1.csv"), write("b;a\n0,5;3\n", "2.csv")]
    assert columns(paths) == {"a": [1, 3], "b": [2, 0.5]}
    with pytest.raises(DataError, match=r"3\.csv has the columns"):
        scan_csv([*paths, write("a,c\n1,2\n", "3.csv")])
