import datetime
import pickle

import pytest

from flink_gpu.errors import DataError, StorageError, UsageError
from flink_gpu.formats import lines
from flink_gpu.formats.edge_roles import ROLES
from flink_gpu.formats.edges import scan_edges


def rows(path, **options):
    return [tuple(row.values()) for row in scan_edges(path, **options).to_arrow().to_pylist()]


TRIPLES = [("ann", "knows", "bob"), ("bob", "likes", "Zoë"), ("Zoë", "knows", "ann")]
BODY = "ann,knows,bob\nbob,likes,Zoë\nZoë,knows,ann\n"
FORMS = {
    "comma": BODY,
    "tab": BODY.replace(",", "\t"),
    "semicolon": BODY.replace(",", ";"),
    "bar": BODY.replace(",", "|"),
    "spaces": BODY.replace(",", "   "),
    "padded": BODY.replace(",", " , "),
    "crlf": BODY.replace("\n", "\r\n"),
    "cr": BODY.replace("\n", "\r"),
    "no final newline": BODY.rstrip(),
    "blank rows": "\n" + BODY.replace("\n", "\n \n,,\n"),
    "comments": "# one\n% two, three\n" + BODY.replace("\n", "\n# more, and, more\n"),
    "header": "Subject,Predicate,Object\n" + BODY,
    "commented header": "#head,relation,tail\n" + BODY,
    "title": "Who knows whom\nExported,today\n\nhead,relation,tail\n" + BODY,
    "padded title": "Who knows whom,,\n,,\nhead,relation,tail\n" + BODY,
    "sep line": "sep=;\n" + BODY.replace(",", ";"),
    "trailing delimiter": BODY.replace("\n", ",\n"),
    "quoted": '"ann","knows","bob"\n"bob", "likes", "Zoë"\n"Zoë","knows","ann"\n',
    "reordered": "to,from,note,type\nbob,ann,x,knows\nZoë,bob,,likes\nann,Zoë,y,knows\n",
}


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_need_no_options(write, form):
    assert rows(write(FORMS[form])) == TRIPLES
    assert rows(write(FORMS[form]), split_bytes=9) == TRIPLES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["e.csv", "e.csv.gz", "e.csv.zst"])
def test_encodings_and_compression(write, encoding, name):
    mark = "\ufeff" if "16" in encoding else ""
    assert rows(write(mark + BODY, name, encoding), split_bytes=9) == TRIPLES


def test_another_encoding_is_named_not_guessed(write):
    path = write(BODY, encoding="cp1252")
    with pytest.raises(DataError, match=r"line 2: the text is not utf-8.*encoding="):
        rows(path)
    assert rows(path, encoding="cp1252") == TRIPLES


DAY = datetime.date(2024, 1, 5)


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("nan\tknows\tNA\nnull\tknows\t007\n7\tknows\tnan\n", ("nan", "knows", "NA")),
        ("person,friend\nann,bob\n", ("ann", "edge", "bob")),
        ("author,paper\na17,p3\na18,p3\n", ("a17", "edge", "p3")),
        ("drug,relation,illness\naspirin,treats,pain\n", ("aspirin", "treats", "pain")),
        ("who,did,whom\nAnn Lee,met,Bob Ray\n", ("Ann Lee", "met", "Bob Ray")),
        ("0,1\n0,2\n", ("0", "edge", "1")),
        ("1::1193::5::978300760\n1::661::3::978302109\n", ("1", "edge", "1193", 5.0, 978300760)),
        ("std::a std::b\nstd::b std::c\n", ("std::a", "edge", "std::b")),
        ("% sym\n% 3 2 2\n1 2 1 1082040961\n", ("1", "edge", "2", 1.0, 1082040961)),
        ('{"src": "a", "note": [1], "dst": "b"}\n', ("a", "edge", "b")),
        ('{"source": 9007199254740993, "target": 2, "weight": 1}\n', ("9007199254740993", "edge", "2", 1.0)),
        ("007\tr\t7\n", ("007", "r", "7")),
        ("a b\nc d\n", ("a", "edge", "b")),
        ("node1 node2\nnode3 node4\n", ("node1", "edge", "node2")),
        ("protein1 protein2\nP53 MDM2\n", ("P53", "edge", "MDM2")),
        ("# FromNodeId ToNodeId\n101   124836179\n", ("101", "edge", "124836179")),
        ('\ufeffHead;Relation;Tail\r\n"Paris; TX";in;Texas\r\n;;\r\n', ("Paris; TX", "in", "Texas")),
        ("source,target,weight\na,b,0.5\nb,c,2\n", ("a", "edge", "b", 0.5)),
        ("1 3 0.5\n1 5 2\n", ("1", "edge", "3", 0.5)),
        ("a;b;0,5\nb;c;2\n", ("a", "edge", "b", 0.5)),
        ("a b 3\nb c 2\n", ("a", "edge", "b", 3.0)),
        ("1 2 1082040961\n3 4 1082155839\n", ("1", "edge", "2", 1082040961)),
        ("1,2,4,1082040961\n3,4,5,1082155839\n", ("1", "edge", "2", 4.0, 1082040961)),
        ("a\tr\tb\t2024-01-05\n", ("a", "r", "b", DAY)),
        ("a\tr\tb\t0.9\n", ("a", "r", "b", 0.9)),
        ("1\t2\tcites\n2\t3\tcites\n", ("1", "cites", "2")),
        ('a\tsays\t5" nails\n', ("a", "says", '5" nails')),
        ('a\tname\t"Al"@en\n', ("a", "name", '"Al"@en')),
    ],
)
def test_columns_are_told_apart(write, text, first):
    assert rows(write(text))[0] == first


@pytest.mark.parametrize(
    ("text", "message", "options", "first"),
    [
        ("1 2 3\n4 5 6\n", "line 1.*columns=", {"columns": ["head", "tail", "relation"]}, ("1", "3", "2")),
        ("#a\tb\nc\td\n", "line 1.*comments=", {"comments": ""}, ("#a", "edge", "b")),
        ("#a\t#b\n#c\t#d\n", "line 1.*comments=", {"comments": ""}, ("#a", "edge", "#b")),
        ("a;b;1,234\n", "line 1.*decimal=", {"decimal": ","}, ("a", "edge", "b", 1.234)),
        ("My graph\t\t\na\tr\tb\n", "line 1.*skip_rows=", {"skip_rows": 1}, ("a", "r", "b")),
        ('a\tr\t"b\nc\tr\td\n', "line 1.*quote=", {"quote": ""}, ("a", "r", '"b')),
        (
            "a born 1990-01-01\nb born 1991-01-01\n",
            "columns=",
            {"columns": ROLES[:3]},
            ("a", "born", "1990-01-01"),
        ),
        ("a b\n# end\n", "line 2.*comments=", {"comments": "#"}, ("a", "edge", "b")),
        ("ego,alter\n" + "ann,bob\n" * 50, "line 1.*header=", {"header": True}, ("ann", "edge", "bob")),
        ("1 2\n2 3 4 5\n6\n", "line 2", {"adjacency": True}, ("1", "edge", "2")),
        ("source,target\ntarget,x\n", "line 1.*header=", {"header": False}, ("source", "edge", "target")),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(write, text, message, options, first):
    with pytest.raises(DataError, match=message):
        rows(write(text))
    assert rows(write(text), **options)[0] == first


@pytest.mark.parametrize("at", [0, 2, 29_000])
@pytest.mark.parametrize("bad", ["c\tr", "c\tr\td\te", "c\t\td"])
def test_a_bad_row_is_reported_from_any_split(write, at, bad):
    body = [f"n{i}\tlinks\tn{i + 1}" for i in range(30_000 if at > 2 else 9)]
    body[at] = bad
    path = write("# note\r\nhead\trelation\ttail\r\n" + "\r\n".join(body))
    with pytest.raises(DataError, match=f"{path}, line {at + 3}: "):
        rows(path, split_bytes=200_000)


def test_a_short_first_row_is_not_taken_for_a_title(write):
    with pytest.raises(DataError, match="line 2: expected 2 values but found 3"):
        rows(write("a\tr\nb\tr\tc\nc\tr\td\n"))


def test_n_triples(write):
    text = '# note\n<u:a> <u:knows> _:b .\n_:b <u:name> "Bee, \\"the\\" second"@en . # why\n'
    assert rows(write(text)) == [
        ("<u:a>", "<u:knows>", "_:b"),
        ("_:b", "<u:name>", '"Bee, \\"the\\" second"@en'),
    ]
    with pytest.raises(DataError, match=r"line 4: .* not an N-Triples statement"):
        rows(write(text + "<u:a> <u:knows> .\n"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("#No statement.\n\n", []),
        ('_:s<u:p>"x".\n<u:s><u:p>_:o.\n', [("_:s", "<u:p>", '"x"'), ("<u:s>", "<u:p>", "_:o")]),
        ('<u:s> <u:p> "\0\t\v\f\x7f" .\n#<u:s> <u:p> <u:o> .\n', [("<u:s>", "<u:p>", '"\0\t\v\f\x7f"')]),
        ('\t<u:s>\t<u:p#x> "a\\\\"^^<u:t>.#c\r', [("<u:s>", "<u:p#x>", '"a\\\\"^^<u:t>')]),
    ],
)
def test_the_corners_of_n_triples(write, text, expected):
    assert rows(write(text, "corner.nt")) == expected


def test_rows_that_begin_like_comments_are_kept(write):
    assert [row[0] for row in rows(write("a\tb\n#c\td\n##e\tf\n%\tg\n"))] == ["a", "#c", "##e", "%"]
    assert rows(write("# nodes\na b\n#c a b\n"), adjacency=True)[1:] == [
        ("#c", "edge", "a"),
        ("#c", "edge", "b"),
    ]


def test_folders_globs_and_lists_read_in_natural_order(write, tmp_path, monkeypatch):
    for name in ("part-10.csv", "part-2.csv.gz", "_SUCCESS", ".part-3.csv"):
        write(f"from,to\n{name},x\n", f"in/{name}")
    write("", "in/part-4.csv")
    monkeypatch.chdir(tmp_path)
    for path in ("in", "in/*", ["in", "in/*.csv"], ["in/part-2.csv.gz", tmp_path / "in/part-10.csv"]):
        assert [row[0] for row in rows(path)] == ["part-2.csv.gz", "part-10.csv"]
    scan = pickle.loads(pickle.dumps(scan_edges("in", relation="cites")))
    monkeypatch.chdir("/")
    assert next(scan.read(scan.splits[1], ["tail", "relation"])).to_pydict() == {
        "tail": ["x"],
        "relation": ["cites"],
    }


def test_missing_changed_and_damaged_files(write, tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        scan_edges(tmp_path / "nothing")
    with pytest.raises(UsageError, match="matches no files"):
        scan_edges(tmp_path / "*.tsv")
    scan = scan_edges(path := write(BODY))
    write(BODY * 2)
    with pytest.raises(StorageError, match="changed"):
        scan.to_arrow()
    path.unlink()
    with pytest.raises(StorageError, match="every TaskManager must"):
        scan.to_arrow()
    for name in ("e.gz", "e.zst"):
        packed = write("".join(f"a{i},b{i}\n" for i in range(999)), name)
        packed.write_bytes(packed.read_bytes()[:-20])
        with pytest.raises(DataError, match=f"{name} is damaged"):
            rows(packed)


def test_a_line_beyond_the_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 100_000)
    with pytest.raises(DataError, match="line 2: the line is longer than the limit"):
        rows(write("a,b\n" + "x" * 400_000 + ",y\n"))


@pytest.mark.parametrize(
    "options",
    [
        {"columns": ["head"]},
        {"columns": ["head", "tail"]},
        {"relation": "r"},
        {"delimiter": "ab"},
        {"delimiter": 9},
        {"encoding": "x"},
        {"encoding": "base64"},
        {"encoding": 1252},
    ],
)
def test_unusable_options_are_refused(write, options):
    with pytest.raises(UsageError):
        scan_edges(write(BODY), **options)
