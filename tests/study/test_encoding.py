import pytest

from forklab.encoding import SAMPLE_BYTES, detect_encoding, read_text
from forklab.errors import InputError

TEXT = "name: café\nnote: “naïve” – 5 €\n"


@pytest.mark.parametrize(
    "codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_end_gives_the_same_text(tmp_path, codec, line_end):
    (tmp_path / "s.yaml").write_bytes(TEXT.replace("\n", line_end).encode(codec))
    assert read_text(tmp_path / "s.yaml") == TEXT


def test_no_damaged_byte_makes_utf8_pass_for_windows_1252(tmp_path):
    data = TEXT.encode()
    for at in range(len(data)):
        (tmp_path / "s.yaml").write_bytes(data[:at] + b"\xe9" + data[at + 1 :] + b"\xe9\n")
        with pytest.raises(InputError, match=r"s.yaml:\d: this line is not valid utf-8"):
            read_text(tmp_path / "s.yaml")


@pytest.mark.parametrize(
    "data",
    [
        b"a\ncaf\xc3 au lait",
        b"a\nit\xe2\x80s",
        b"a\nsome \xff text",
        b"a\nnot \x81 assigned",
        "a\nПривет".encode("cp1251"),
        "a\n你好世界".encode("gbk"),
    ],
)
def test_bytes_that_are_not_western_text_are_refused_by_line(tmp_path, data):
    (tmp_path / "s.yaml").write_bytes(data)
    with pytest.raises(InputError, match=r"s\.yaml:2"):
        read_text(tmp_path / "s.yaml")


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["| `a` | `b` |\n| --- | --- |\n" * 9, "0;1;0,5\n" * 9, "a\n你好 世界\n", "abc"]
)
def test_utf16_without_a_mark_is_read_whatever_its_text_looks_like(tmp_path, codec, text):
    (tmp_path / "a.txt").write_bytes(text.encode(codec))
    assert read_text(tmp_path / "a.txt") == text


def test_a_table_of_symbols_is_read_as_windows_1252(tmp_path):
    (tmp_path / "a.csv").write_bytes("€5;£3;½\n".encode("cp1252") * 99)
    assert read_text(tmp_path / "a.csv") == "€5;£3;½\n" * 99


def test_a_guess_of_windows_1252_is_announced(caplog):
    assert detect_encoding(b"caf\xe9\n", "a.csv") == "cp1252"
    assert "a.csv is not UTF-8" in caplog.text


def test_a_sample_that_ends_inside_a_character_is_utf8():
    assert detect_encoding(b"a" * (SAMPLE_BYTES - 1) + b"\xc3", "a.txt") == "utf-8"


@pytest.mark.parametrize("name", ["utf-9", "base64", ""])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(InputError, match="not a text encoding"):
        detect_encoding(b"a", "a.txt", name)
