"""`--data` gives the same examples however a file was saved, and names the line of what it can't read."""

import csv
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.tools.data import builtin
from lockstep.tools.data.examples import read_examples
from lockstep.tools.usage import UsageError

ROWS = [("Good, café", "pos"), ('A "dud"', "neg"), ("fine; ok", "pos"), ("dull", "neg")]
CSV = 'id,text,label\n1,"Good, café",pos\n2,"A ""dud""",neg\n3,fine; ok,pos\n4,dull,neg\n'
SEMICOLONS = 'text;label\nGood, café;pos\n"A ""dud""";neg\n"fine; ok";pos\ndull;neg\n'
TSV = 'label\tsentence\npos\tGood, café\nneg\tA "dud"\npos\tfine; ok\nneg\tdull\n'
JSON_LINES = (
    '{"text": "Good, caf\\u00e9", "label": "pos"}\n\n{"Label": "neg", "text": "A \\"dud\\""}\n'
    '{"text": "fine; ok", "label": "pos", "extra": [1]}\n{"text": "dull", "label": "neg"}'
)
ARRAY = json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=2, ensure_ascii=False)


def read(folder, name, content, labelled=True, **options):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_examples(path, labelled=labelled, **options)


def pairs(examples):
    return [(text, examples.classes[label]) for text, label in zip(examples.texts, examples.labels, strict=True)]


SAVED_FORMS = {
    "plain.csv": CSV,
    "marked.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-be"),
    "utf32.csv": CSV.encode("utf-32"),
    "windows.csv": CSV.encode("cp1252"),
    "windows-with-a-late-accent.csv": CSV.replace("label\n", "label" + "\n" * 300_000).encode("cp1252"),
    "dos.csv": SEMICOLONS.encode("cp1252") + b"\x1a",
    "crlf.CSV": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "declared-separator.csv": "sep=;\n" + SEMICOLONS,
    "titled.csv": "Review\nExported by Ann, on Monday,,\n,,\n" + CSV,
    "blank-rows.csv": CSV.replace("\n", "\n\n,,\n"),
    "header-case.csv": CSV.replace("id,text,label", "ID, Text ,LABEL"),
    "joined.csv": CSV.replace("3,", "\ufeffid,text,label\n3,"),
    "label-case.csv": CSV.replace("ok,pos", "ok, POS "),
    "plain.tsv": TSV,
    "excel-quotes.tsv": TSV.replace('A "dud"', '"A ""dud"""'),
    "excel-unicode.txt": TSV.replace("\n", "\r\n").encode("utf-16"),
    "plain.jsonl": JSON_LINES,
    "marked.json": JSON_LINES.encode("utf-8-sig"),
    "no-extension": JSON_LINES,
    "array.json": ARRAY,
    "array-on-one-line.json": json.dumps(json.loads(ARRAY)),
    "array-from-windows.json": ("\r\n" + ARRAY.replace("\n", "\r\n")).encode("utf-16"),
    "array.txt": ARRAY,
    "long-records.json": ARRAY.replace('"label"', f'"notes": "{"], " * 40_000}", "label"'),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_every_saved_form_gives_the_same_examples(tmp_path, name):
    assert pairs(read(tmp_path, name, SAVED_FORMS[name])) == ROWS


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.text('ab,;|\t"\né', min_size=1).map(lambda text: f"x{text}x"), min_size=2, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, texts, delimiter, quoting):
    rows = [(text, "pq"[i % 2]) for i, text in enumerate(texts)]
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter, quoting=quoting).writerows([("text", "label"), *rows])
    assert pairs(read(tmp_path_factory.mktemp("table"), "t.csv", saved.getvalue())) == rows


def test_stray_quotes_in_a_tsv_do_not_join_rows(tmp_path):
    examples = read(tmp_path, "t.tsv", 'text\tlabel\n"opens\t0\ncloses"\t1\n')
    assert pairs(examples) == [('"opens', "0"), ('closes"', "1")]


def test_numbers_are_one_class_however_they_are_spelled(tmp_path):
    examples = read(tmp_path, "t.csv", "text;label\na;1\nb;1.0\nc;1,0\nd;1.00E+00\ne;0\nf;00\n")
    assert (examples.classes, examples.labels) == (["0", "1"], [1, 1, 1, 1, 0, 0])


def test_columns_are_chosen_by_name(tmp_path):
    content = "Star Rating,text,Said\n5,no,yes\n1,no,indeed\n"
    examples = read(tmp_path, "t.csv", content, text_column="said", label_column="star_rating")
    assert pairs(examples) == [("yes", "5"), ("indeed", "1")]


def test_one_column_needs_no_quotes_around_commas(tmp_path):
    assert read(tmp_path, "t.csv", 'text\na, b\n"c, d"\n', labelled=False).texts == ["a, b", "c, d"]


def test_an_array_of_strings_is_unlabelled_text(tmp_path):
    assert read(tmp_path, "t.json", '["a, b", "c"]', labelled=False).texts == ["a, b", "c"]


def test_running_text_keeps_every_word(tmp_path):
    words = [f"w{i}" for i in range(3000)]
    lines = [" ".join(words[i : i + 10]) for i in range(0, len(words), 10)]
    examples = read(tmp_path, "t.txt", "\r\n\r\n".join(lines).encode("utf-16"), labelled=False)
    assert len(examples.texts) > 10
    assert " ".join(examples.texts).split() == words


def test_what_was_assumed_or_left_out_is_reported(tmp_path):
    notes = read(tmp_path, "t.csv", (CSV + "5,,pos\n,Total,4\n").encode("cp1252")).notes
    assert notes == [
        "The file is not UTF-8, and was read as Windows-1252.",
        "Rows with no text were left out: 1, the first on line 6.",
        "Labels that are used only once, and may be slips: '4' on line 7.",
    ]


BAD_FILES = [
    ("t.csv", CSV + "5,good, really,pos\n", "line 6: 4 cells under a header of 3"),
    ("t.csv", CSV + '5,"two\nlines",pos\n6,unlabelled,\n', "line 8: this row has text but no label"),
    ("t.csv", CSV + "5,computed,#DIV/0!\n", "line 6: this row has text but no label, only '#DIV/0!'"),
    ("t.csv", CSV + '5,"never closed,pos\n6,more,neg\n', "line 6: a quoted cell is not closed"),
    ("t.csv", "Title\nsaid,label\na,b\n", "line 2: no column is called 'text'.*'said', 'label'.*--text-column"),
    ("t.csv", "review,comment,label\na,b,c\n", "line 1: the text could be in any of 'review', 'comment'"),
    ("t.csv", "text,Text,label\na,b,c\n", "line 1: more than one column is called 'text'"),
    ("t.csv", "text,label\na,x\nb,X\n", "only the label 'x'"),
    ("t.csv", "text,label\n" + "".join(f"a,{i}\n" for i in range(2000)), "line 1002: over 1000 different labels"),
    ("t.csv", "text,label\n", "has no text"),
    ("t.csv", "", "is empty"),
    (
        "t.csv",
        "text,label\na,b\n\u0436\u0438\u0437\u043d\u044c,c\n".encode("cp1251"),
        "line 3: this is not valid UTF-8",
    ),
    ("t.csv", CSV.encode() + b"5,caf\xe9,pos\n", "line 6: this is not valid UTF-8"),
    ("t.csv", CSV.encode("utf-16")[:-1], "line 5: this is not valid UTF-16"),
    ("t.csv", b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "is not a text file"),
    ("t.csv", b"PK\x03\x04\x14\x00", "is a workbook"),
    ("t.jsonl", '{"text": "a", "label": 1}\n{"text": "b",\n', "line 2: Expecting property name"),
    ("t.jsonl", '{"text": "a", "label": 1}\n{"body": "b", "label": 0}\n', "line 2: no column is called 'text'"),
    ("t.jsonl", '{"text": "a", "label": [1, 2]}\n', "line 1: 'label' holds a list"),
    ("t.jsonl", '{"text": "a", "label": NaN}\n', "line 1: this row has text but no label, only 'nan'"),
    ("t.json", '[{"text": "a", "label": 1},\n["b", 0]]', "line 2: this is not an object"),
    ("t.json", ARRAY.replace('"neg"', "null"), "line 6: this row has text but no label"),
    ("t.json", ARRAY.replace('"dull"', "dull"), "line 15: this is not valid JSON"),
    ("t.json", ARRAY.replace("},", "}"), "line 6: a comma or ] is missing"),
    ("t.json", ARRAY[:-2], "line 17: the array is not closed"),
    ("t.json", ARRAY + "\n" + ARRAY, "line 19: there is more after the end"),
    ("t.json", "[ ]", "has no text to"),
    ("t.txt", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[message for *_, message in BAD_FILES])
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("name", ["rows.csv", "one-line.txt", "array.json"])
def test_a_large_file_is_streamed_and_sampled_throughout(tmp_path, name):
    rows = (f"{i} {'word ' * 400},{i % 2}" for i in range(10_000))
    path = tmp_path / name
    if name == "array.json":
        path.write_text(json.dumps([{"text": row} for row in rows]))
    else:
        path.write_text("text,label\n" + ("\n" if name == "rows.csv" else " ").join(rows))
    tracemalloc.start()
    examples = read_examples(path, labelled=False, most=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    numbers = [int(word) for text in examples.texts for word in text.split() if word.isdigit()]
    assert len(examples.texts) == 100
    assert min(numbers) < 1000 and max(numbers) > 9000
    assert peak < path.stat().st_size / 4


def test_the_default_data_is_large_enough_to_train_on():
    assert sum(len(text.split()) for text in builtin.reference_manual().texts) > 20_000
    sentences = builtin.docstrings()
    assert len(set(sentences.texts)) == len(sentences.texts)
    assert all(sentences.labels.count(label) > 200 for label in range(len(sentences.classes)))
