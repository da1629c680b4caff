"""A record's warnings are only in `warnings`, by name."""

import json
from collections.abc import Iterator

import sqlalchemy as sa
from alembic import op

from haltode.training.records import Record, encode, with_named_warnings

revision = "5"
down_revision = "4"

_PAGE = 1000


def upgrade() -> None:
    connection = op.get_bind()
    table = sa.Table("records", sa.MetaData(), autoload_with=connection)
    warned = sa.select(table.c.job_id).where(table.c.body.contains('"warning": ')).distinct()
    for job_id in connection.scalars(warned).all():
        for record in with_named_warnings(_records(connection, table, job_id)):
            if "warnings" in record:
                update = table.update().filter_by(job_id=job_id, seq=record["seq"])
                connection.execute(update.values(body=encode(record)))


def _records(connection: sa.Connection, table: sa.Table, job_id: str) -> Iterator[Record]:
    """Read in pages, since a job may have more records than fit in memory."""
    query = sa.select(table.c.seq, table.c.body).filter_by(job_id=job_id).order_by(table.c.seq)
    after = 0
    while page := connection.execute(query.where(table.c.seq > after).limit(_PAGE)).all():
        after = page[-1].seq
        yield from (json.loads(row.body) for row in page)
