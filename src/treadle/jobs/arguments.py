"""A job's arguments as a person reads them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from treadle.jobs.spec import read_spec
from treadle.model.errors import TreadleError
from treadle.model.stored import parsed
from treadle.stores.types import StoredJob
from treadle.workflows.placeholder import fill


def readable_arguments(job: StoredJob) -> dict[str, Any]:
    """The arguments as JSON values, with each placeholder in words, and a Celery message as its call."""
    spec, text = read_spec(job.spec), job.args
    if tag := spec.workflow.placeholder_tag:
        text = fill(text, tag, lambda position: json.dumps(f"(the result of job {job.needs[position]})"))
    values: dict[str, Any] | None = parsed(text, lambda found: {**found})
    if values is None:
        raise TreadleError(f"The stored arguments of job {job.id} are corrupt.")
    return (spec.meta.get("framework") == "celery" and _celery_call(values)) or values


def _celery_call(message: Mapping[str, Any]) -> dict[str, Any] | None:
    """The call in a JSON body. A body of another serializer, such as pickle, is never loaded."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        args, kwargs, _ = json.loads(message["body"])
        return {"args": args, "kwargs": kwargs}
    return None
