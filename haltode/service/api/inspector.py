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
from haltode.training.config.schema import Config
from haltode.training.config.sections import READING_KEYS, DataConfig
from haltode.training.data.equation_columns import Outline, fit_to
from haltode.training.data.named_files import UploadedFiles

_MOST_CHECKED_BYTES = 128 << 20  # Reading more would keep a submission waiting for too long.
_CHECKED_KEYS = {"name", "path", "test_path", "targets", "time_format", *READING_KEYS}

Question = Literal["preview", "first_config", "first_equations"]


class Inspector:
    """It has two processes, so that no submission waits for the preview of a large file."""

    def __init__(self, database: Database, limits: Limits) -> None:
        self._database, self._folder = database, uploads_folder(database)
        self._allowed = limits.folders
        work, advice = "Reading the file", "Try with its first rows alone"
        self._viewer = Responder("inspecting", limits, work, advice)
        self._checker = Responder("inspecting", limits, work, advice)
        # The editor checks a config at every change, and a sweep checks each of its own.
        self._remembered = lru_cache(maxsize=64)(self._check)

    def close(self) -> None:
        self._viewer.close()
        self._checker.close()

    async def ask(self, question: Question, data: DataConfig, **more: object) -> Any:
        """Return the answer, or raise `ConfigError` if the file cannot be read or used."""
        request = await to_thread.run_sync(self._request, question, data)
        try:
            reply = await self._viewer.ask_in_turn(request | more)
        except TooMuchWork as error:
            raise ConfigError([("data.path", str(error))]) from None
        if "problems" in reply:
            raise ConfigError([(field, text) for field, text in reply["problems"]])
        return reply["answer"]

    def check_columns(self, config: Config) -> None:
        """Raises `ConfigError` for each key or equation that names a column which its file lacks.

        A file that is large, or that cannot be read here and now, is left for the job to judge.
        """
        if problems := self._about_the_files("wrong_columns", config.data):
            raise ConfigError([(field, text) for field, text in problems])
        has_equations = config.model.kind == "equations"
        if has_equations and (outline := self._about_the_files("outline", config.data)):
            fit_to(Outline(*outline), config.data, config.model)

    def _about_the_files(self, question: str, data: DataConfig) -> Any:
        keys = data.model_dump_json(include=_CHECKED_KEYS | {key for key, _ in data.columns})
        with suppress(OSError, TooBusy, TooMuchWork):
            files = [os.stat(UploadedFiles(self._folder).locate(x)) for x in data.paths.values()]
            if sum(file.st_size for file in files) <= _MOST_CHECKED_BYTES:
                return self._remembered(
                    question, keys, *((x.st_size, x.st_mtime_ns) for x in files)
                )
        return None

    def _check(self, question: str, keys: str, *_versions_of_files: object) -> Any:
        request = self._request(question, DataConfig.model_validate_json(keys))
        return self._checker.ask(request).get("answer")

    def _request(self, question: str, data: DataConfig) -> dict[str, Any]:
        return {
            "question": question,
            "data": data.model_dump(exclude_defaults=True),
            "folder": str(self._folder),
            "names": upload_names(self._database, data.paths.values()),
            "allowed": self._allowed,
        }
