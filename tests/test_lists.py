"""CSV and TSV lists of files and labels."""

import os
from pathlib import Path

import pytest
from conftest import write

import data

FILES = ["a.wav", "clips/b 1.WAV", "clips/\u00e9t\u00e9.wav"]
ROWS = list(zip(FILES, ["dog", "sea waves", "\u96e8"], strict=True))


@pytest.fixture(autouse=True)
def files(work):
    Path("set/clips").mkdir(parents=True)
    for name in FILES:
        Path("set", name).touch()


def read(text, labelled=True, encoding="utf-8"):
    Path("set/list.csv").write_bytes(text.encode(encoding))
    return data.find_entries(Path("set/list.csv"), "audio", labelled)


def lines(pattern):
    return "".join(pattern.format(*row) for row in ROWS)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("file,label\n" + lines("{},{}\n"), id="plain"),
        pytest.param(lines("{},{}\n").rstrip(), id="no header or last newline"),
        pytest.param("\ufeff" + lines("{},{}\n"), id="byte-order mark"),
        pytest.param("File,Label\r\n" + lines("{},{}\r\n"), id="CRLF"),
        pytest.param(lines("{},{}\r"), id="CR"),
        pytest.param("sep=;\nDatei;Klasse\n" + lines("{};{}\n"), id="semicolons"),
        pytest.param("filename\tscene_label\n" + lines("{}\t{}\n"), id="tabs"),
        pytest.param("\n,\nfile,label\n\n" + lines("{},{}\n\n , \n"), id="blank rows"),
        pytest.param("My recordings\n\nfile,label\n" + lines("{},{}\n"), id="title"),
        pytest.param(lines('"{}", "{}"\n'), id="quotes"),
        pytest.param(lines(" {} , {} ,,\n"), id="padding"),
        pytest.param(lines("{1},{0}\n"), id="label first"),
        pytest.param(",filename,fold,target,category\n" + lines("0,{},1,7,{}\n"), id="more columns"),
        pytest.param("file,label,notes\n" + lines('{},{},"one,\ntwo"\n'), id="notes on two lines"),
        pytest.param(lines("./{},{}\n").replace("/", "\\"), id="backslashes"),
        pytest.param(lines("{},{}\n").replace("\u00e9", "e\u0301"), id="decomposed accents"),
        pytest.param("".join(reversed(lines("{},{}\n").splitlines(True))) * 2, id="reordered and repeated"),
        pytest.param(lines("{},{}\n") + "clips/._a.wav,dog\n.DS_Store,dog\n", id="clutter"),
    ],
)
def test_every_spelling_gives_the_same_entries(text):
    assert read(text) == [data.Entry(Path("set", name), label) for name, label in ROWS]


def test_absolute_paths(work):
    assert [entry.path for entry in read(lines(f"{work}/set/{{}},{{}}\n"))] == [work / "set" / name for name in FILES]


def test_a_target_list_gives_devices_and_never_labels():
    entries = read("file,label,device\n" + lines("{},{},phone\n"), labelled=False)
    assert {(entry.label, entry.device) for entry in entries} == {("", "phone")}
    assert len(read(lines("{}\n"), labelled=False)) == 3


def test_a_comma_in_a_name_needs_no_quotes_in_a_single_column():
    Path("set/rain, heavy.wav").touch()
    assert [entry.path.name for entry in read("a.wav\nrain, heavy.wav\n", False)] == ["a.wav", "rain, heavy.wav"]


@pytest.mark.parametrize("header", ["", "file,label\n"])
def test_a_first_file_without_a_suffix_is_not_taken_for_a_header(header):
    write("set/take.wav").rename("set/take")
    assert [entry.label for entry in read(f"{header}take,cat\na.wav,dog\n")] == ["dog", "cat"]


def test_dcase_meta_csv():
    Path("set/bus-lyon-1-2-s3.wav").touch()
    (entry,) = read("filename\tscene_label\tidentifier\tsource_label\nbus-lyon-1-2-s3.wav\tbus\tlyon-1\ts3\n")
    assert (entry.label, entry.device) == ("bus", "s3")
    assert read("bus-lyon-1-2-s3.wav\tbus\tlyon-1\n") == [entry]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no audio files"),
        ("file,label\na.png,dog\n", "lists no audio files"),
        ("._a.wav,dog\n", "lists no audio files"),
        ("a.wav\n", "needs one column of labels"),
        ("a.wav,dog,7\n", "needs one column of labels"),
        ("a.wav,dog\n\nclips/b 1.WAV,\n", "line 3: clips/b 1.WAV has no label"),
        ("a.wav,dog\n,cat\n", "line 2: no file"),
        ("a.wav,dog\na.wav,cat\n", "line 2: a.wav is listed twice"),
        ("a.wav,dog\ngone.wav,cat\n", f"line 2: set{os.sep}gone.wav does not exist"),
        ('a.wav,"dog\nclips/b 1.WAV,cat\n', "line 1: .*quote"),
        ("file,label\na.wav,dog, barking\nclips/b 1.WAV,dog\n", "line 2: .*more cells than the header"),
        ("file,label\ngone,cat\na.wav,dog\n", "line 2: .*gone does not exist"),
        ("".join(f"{n}.wav,dog\n" for n in range(60)), r"(?s)60 bad row.*and 10 more$"),
    ],
    ids=range(13),
)
def test_a_bad_list_says_what_and_where(text, message):
    with pytest.raises(data.InputError, match=message) as error:
        read(text)
    assert "list.csv" in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_with_the_remedy(encoding):
    with pytest.raises(data.InputError, match="CSV UTF-8"):
        read("clips/\u00e9t\u00e9.wav,dog\n", encoding=encoding)
