"""Values as the JSON text that an engine's statements and scripts take."""

import pydantic_core


def to_json(value: object) -> str:
    return pydantic_core.to_json(value).decode()
