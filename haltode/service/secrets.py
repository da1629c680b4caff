"""Keeping credentials from the processes that run users' models, whose output is logged."""

import os

from haltode.service.database import URL_VARIABLE


def without_secrets() -> dict[str, str]:
    secret = ("HALTODE_TOKEN", URL_VARIABLE, "PGPASSWORD")
    return {name: value for name, value in os.environ.items() if name not in secret}
