"""What packed files are found to unpack to, whatever they say of themselves."""

import gzip
import io
import struct
import zipfile
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from haltode.service.workers.responder import Responder
from haltode.training.config.limits import Limits

SIZE = 2_000_000
ROWS, TEXT = 2000, "a" * 1000


def as_parquet(column, **options):
    parquet.write_table(pa.table({"x": column}), file := io.BytesIO(), **options)
    return file.getvalue()


def as_zip(*members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for number, member in enumerate(members):
            archive.writestr(f"xl/worksheets/sheet{number}.xml", member)
    return file.getvalue()


def understated(archive):
    return archive.replace(struct.pack("<I", SIZE), struct.pack("<I", 10))


def after_damage(archive):
    return archive.replace(b"sheet0", b"broken", 1)


zeros, texts = np.zeros(SIZE // 8), [TEXT] * ROWS
PACKED = {
    "gzip": lambda: gzip.compress(bytes(SIZE)),
    "gzip in pieces": lambda: gzip.compress(bytes(SIZE // 2)) * 2,
    "gzip of gzip": lambda: gzip.compress(gzip.compress(bytes(SIZE))),
    "zip": lambda: as_zip(*[bytes(SIZE // 4)] * 4),
    "zip by bzip2": lambda: as_zip(bytes(SIZE), method=zipfile.ZIP_BZIP2),
    "zip that understates": lambda: understated(as_zip(bytes(SIZE))),
    "zip after damage": lambda: after_damage(understated(as_zip(b"", bytes(SIZE)))),
    "gzip of zip": lambda: gzip.compress(as_zip(bytes(SIZE))),
    "zip of parquet": lambda: as_zip(as_parquet(zeros)),
    "gzip of parquet": lambda: gzip.compress(as_parquet(zeros)),
    "numbers": lambda: as_parquet(zeros, row_group_size=50_000),
    "bytes": lambda: as_parquet(np.zeros(SIZE, np.uint8)),
    "nulls": lambda: as_parquet(pa.nulls(len(zeros), pa.float64())),
    "lists": lambda: as_parquet(list(zeros.reshape(10, -1))),
    "fixed text": lambda: as_parquet(pa.array(texts, pa.binary(1000))),
    "coded text": lambda: as_parquet(texts, row_group_size=300),
    "categories": lambda: as_parquet(pa.array(texts).dictionary_encode()),
    "nested text": lambda: as_parquet([[{"n": 1, "a": TEXT}] * 2] * 1000, row_group_size=300),
    "plain text": lambda: as_parquet(texts, use_dictionary=False, compression="zstd"),
    "shared prefixes": lambda: as_parquet(
        texts, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"
    ),
}


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "file"
    with closing(Responder("measuring", Limits(), "Unpacking", "Send less")) as measurer:

        def measure(content, most):
            path.write_bytes(content)
            return measurer.ask({"path": str(path), "most": most})["bytes"]

        yield measure


@pytest.mark.parametrize("kind", PACKED)
def test_a_file_is_measured_by_its_values(measure, kind):
    content = PACKED[kind]()
    assert len(content) < SIZE / 20
    assert measure(content, 2 * SIZE) == pytest.approx(SIZE, rel=0.03)
    assert measure(content, SIZE // 10) > SIZE // 10


def test_the_count_stops_at_the_limit(measure):
    assert measure(gzip.compress(bytes(SIZE)) * 10_000, SIZE) < 2 * SIZE


def test_archives_nested_too_deeply_count_as_too_large(measure):
    content = b"x,y\n"
    for _ in range(9):
        content = gzip.compress(content)
    assert measure(content, SIZE) > SIZE


@pytest.mark.parametrize("start", [b"PAR1", b"PK\3\4", b"\x1f\x8b"])
def test_damage_is_left_for_the_reader(measure, start):
    assert measure(start + bytes(100), SIZE) == 0
