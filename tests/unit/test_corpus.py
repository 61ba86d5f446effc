import gzip
import io
import tarfile

import pytest

from gpuyard_core.data.datasets.corpus import preview_text, read_text
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError

FRENCH = "Le garçon a mangé une crème brûlée.\nC\u2019était déjà l\u2019été à Zürich.\n"


@pytest.fixture
def files(tmp_path):
    def write(*contents):
        sources = [Source(f"{number}.txt", tmp_path / str(number)) for number in range(len(contents))]
        for source, content in zip(sources, contents, strict=True):
            source.path.write_bytes(content)
        return sources

    return write


def tar_of(text):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"), io.BytesIO(text))
    return file.getvalue()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(files, encoding, line_end):
    sources = files(FRENCH.replace("\n", line_end).encode(encoding))
    preview = preview_text(sources)
    assert "".join(read_text(sources)) == preview.start == FRENCH
    assert (preview.length, preview.whole) == (len(FRENCH), True)


def test_files_are_joined_by_a_line_end_and_empty_ones_passed_over(files):
    assert "".join(read_text(files(b"a b", b"", b" \n", gzip.compress(b"c\n"), b"d"))) == "a b\nc\nd"


@pytest.mark.parametrize("phrase", ["one long line ", "длинная строка ", "没有空格的一行"])
def test_one_line_of_megabytes_is_read_whole_and_its_length_estimated(files, phrase):
    text = phrase * 150_000
    preview = preview_text(sources := files(text.encode()))
    assert "".join(read_text(sources)) == text
    assert (preview.whole, preview.length) == (False, pytest.approx(len(text), rel=0.01))


def test_the_length_of_many_files_is_estimated_from_the_first_few(files):
    preview = preview_text(files(*[b"ten chars\n"] * 100))
    assert (preview.whole, preview.length, preview.start.count("ten")) == (False, 1000, 16)


def test_mustard_where_a_tar_has_its_mark_is_text(files):
    assert preview_text(files(b"x" * 255 + b" mustard seeds")).length == 269


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ([b"%PDF-1.7\n"], "0.txt is a document or an archive"),
        ([gzip.compress(tar_of(b"words"))], "0.txt is a document or an archive"),
        ([b"text", b"a few\x00 words\x01"], "1.txt is not plain text: it has control characters"),
        ([b""], "0.txt is empty"),
        ([b"", b"\n"], "none of the files has any text"),
    ],
)
def test_what_is_not_text_is_refused_by_name(files, contents, cause):
    with pytest.raises(BadInputError, match=cause):
        preview_text(files(*contents))


def test_a_change_of_encoding_after_the_preview_is_named(files):
    with pytest.raises(BadInputError, match=r"0\.txt starts as utf-8 text, but is not further on"):
        list(read_text(files("é ".encode() * 500_000 + "é a".encode("cp1252"))))


def test_text_that_starts_with_no_accents_may_go_on_in_windows_1252(files):
    assert "".join(read_text(files(b"a " * 600_000 + "café".encode("cp1252")))).endswith("a café")
