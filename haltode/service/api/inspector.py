"""Asking the inspecting process about the files that a config names."""

import os
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

from anyio import to_thread

from haltode.errors import ConfigError
from haltode.service.store.database import Database
from haltode.service.store.holds import upload_names
from haltode.service.store.uploads import uploads_folder
from haltode.service.workers.responder import Responder, TooBusy, TooMuchWork
from haltode.training.config.limits import Limits
from haltode.training.config.sections import READING_KEYS, DataConfig
from haltode.training.data.named_files import UploadedFiles

_MOST_CHECKED_BYTES = 128 << 20  # Reading more would keep a submission waiting for too long.
_CHECKED_KEYS = {"name", "path", "test_path", "targets", *READING_KEYS}


class Inspector:
    """It has two processes, so that no submission waits for the preview of a large file."""

    def __init__(self, database: Database, limits: Limits) -> None:
        self._database, self._folder = database, uploads_folder(database)
        self._allowed = limits.folders
        work, advice = "Reading the file", "Try with its first rows alone"
        self._viewer = Responder("inspecting", limits, work, advice)
        self._checker = Responder("inspecting", limits, work, advice)
        # The editor checks a config at every change, and a sweep checks each of its own.
        self._remembered = lru_cache(maxsize=64)(self._wrong_columns)

    def close(self) -> None:
        self._viewer.close()
        self._checker.close()

    async def ask(self, question: Literal["preview", "first_config"], data: DataConfig) -> Any:
        """Return the answer, or raise `ConfigError` if the file cannot be read or used."""
        request = await to_thread.run_sync(self._request, question, data)
        try:
            reply = await self._viewer.ask_in_turn(request)
        except TooMuchWork as error:
            raise ConfigError([("data.path", str(error))]) from None
        if "problems" in reply:
            raise ConfigError([(field, text) for field, text in reply["problems"]])
        return reply["answer"]

    def wrong_columns(self, data: DataConfig) -> list[tuple[str, str]]:
        """Each key that names a column which its file lacks, with a message.

        A file that is large, or that cannot be read here and now, is left for the job to judge.
        """
        keys = data.model_dump_json(include=_CHECKED_KEYS | {key for key, _ in data.columns})
        with suppress(OSError, TooBusy, TooMuchWork):
            files = [os.stat(UploadedFiles(self._folder).locate(x)) for x in data.paths.values()]
            if sum(file.st_size for file in files) <= _MOST_CHECKED_BYTES:
                return self._remembered(keys, *((x.st_size, x.st_mtime_ns) for x in files))
        return []

    def _wrong_columns(self, keys: str, *_versions_of_files: object) -> list[tuple[str, str]]:
        request = self._request("wrong_columns", DataConfig.model_validate_json(keys))
        return [(field, text) for field, text in self._checker.ask(request).get("answer", ())]

    def _request(self, question: str, data: DataConfig) -> dict[str, Any]:
        return {
            "question": question,
            "data": data.model_dump(exclude_defaults=True),
            "folder": str(self._folder),
            "names": upload_names(self._database, data.paths.values()),
            "allowed": self._allowed,
        }
