"""Adds the bodies to `/openapi.json`. FastAPI cannot see them, because the routes read their own."""

from collections.abc import Mapping

import msgspec
from fastapi import FastAPI


def describe_bodies(app: FastAPI, bodies: Mapping[str, type]) -> None:
    """Gives each path in `bodies` the schema of the struct that it takes by POST."""
    document = app.openapi()  # FastAPI caches this dictionary, so changes to it are served.
    schemas, parts = msgspec.json.schema_components(
        bodies.values(), ref_template="#/components/schemas/{name}"
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(parts)
    for path, schema in zip(bodies, schemas, strict=True):
        document["paths"][path]["post"]["requestBody"] = {"content": {"application/json": {"schema": schema}}}
