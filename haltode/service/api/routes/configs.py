"""What an editor needs: the shipped configs, their schema, and a check that queues nothing."""

from typing import Any

from fastapi import APIRouter

from haltode.service import grid
from haltode.service.api.bodies import Document, parsed
from haltode.service.api.dependencies import ServiceDep
from haltode.service.api.views import (
    CONFIG_EXAMPLE,
    CONFIG_SCHEMA,
    Checked,
    ShippedConfig,
    document_body,
)
from haltode.spelling import fold
from haltode.training.config.documents import shipped, shipped_text
from haltode.training.config.schema import Config

router = APIRouter(prefix="/v1/configs", tags=["configs"])


@router.get("")
def shipped_configs() -> list[ShippedConfig]:
    """The configs that come with haltode, as YAML."""
    return [ShippedConfig(name=name, text=shipped_text(name).decode()) for name in shipped()]


@router.get("/schema")
def config_schema() -> dict[str, Any]:
    """The JSON Schema of a config."""
    return CONFIG_SCHEMA


@router.post("/check", openapi_extra=document_body({"type": "object"}, CONFIG_EXAMPLE))
def check(service: ServiceDep, body: Document) -> Checked:
    """Refuse a config or a sweep as submitting it would, or else say which it is."""
    with parsed(body) as given:
        if isinstance(given, dict) and "config" in map(fold, given):
            plan = grid.plan(given, service.limits, service.admit)
            return Checked(kind="sweep", jobs=plan.job_count)
        service.admit(Config.check(given))
    return Checked(kind="job", jobs=1)
