"""Prepares JSON schemas for the grammar compiler."""

import json
import re
from collections.abc import Mapping
from typing import Any

from relight.config.structured import StructuredOutputsParams
from relight.errors import InvalidRequestError

MAX_SCHEMA_DEPTH = 100
MAX_SCHEMA_VALUES = 100_000
# Enough for a line break and deep indentation. Without a bound, a model can write whitespace for ever.
_LONGEST_WHITESPACE = 24
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties")
_OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}

Schema = dict[str, Any]


def read_schema(given: Any, param: str) -> Schema:
    """Takes a schema, its text, or a class that has one."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    elif isinstance(given, str):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{param} has a schema that is not valid JSON: {error}.", param) from None
    if given is True:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidRequestError(f"{param} needs a schema that is a JSON object.", param)
    _check_size(given, param)
    return dict(given)


def arguments_schema(parameters: Mapping[str, Any], param: str) -> Schema:
    """A function can't take arguments that it doesn't name, though its schema seldom says so."""
    schema = {"type": "object"} | read_schema(parameters or {"properties": {}}, param)
    if schema["type"] != "object":
        raise InvalidRequestError(f"{param} has parameters whose type is not object.", param)
    return _closed(schema)


def schema_text(schema: Schema, param: str, options: StructuredOutputsParams | None = None) -> str:
    if options and options.disable_additional_properties:
        schema = _closed_throughout(schema)
    # This replaces any of the request's own, which could tell the compiler to skip what it can't enforce.
    settings = {"lenient": False} | _whitespace(options)
    try:
        return json.dumps(schema | {"x-guidance": settings}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{param} has a schema that is not JSON: {error}.", param) from None


def _whitespace(options: StructuredOutputsParams | None) -> dict[str, object]:
    pattern = options.whitespace_pattern if options else None
    if pattern == "" or (options and options.disable_any_whitespace):
        return {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    pattern = (pattern or r"[ \n\t]+").replace(r"\s", r"[ \n\t\r]").replace("*", "{0,}").replace("+", "{1,}")
    return {
        "whitespace_pattern": re.sub(
            r"\{(\d+),\}", lambda bound: f"{{{bound[1]},{max(int(bound[1]), _LONGEST_WHITESPACE)}}}", pattern
        )
    }


def _check_size(schema: Mapping[str, Any], param: str) -> None:
    level: list[Any] = [schema]
    values = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        if (values := values + sum(map(len, level))) > MAX_SCHEMA_VALUES:
            raise InvalidRequestError(f"{param} has a schema of more than {MAX_SCHEMA_VALUES:,} values.", param)
        inner = (each for outer in level for each in (outer.values() if isinstance(outer, Mapping) else outer))
        if not (level := [each for each in inner if isinstance(each, Mapping | list)]):
            return
    raise InvalidRequestError(f"{param} has a schema nested deeper than the limit of {MAX_SCHEMA_DEPTH}.", param)


def _closed(schema: Schema) -> Schema:
    named, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(named, Mapping) or not isinstance(required, list) or _OPENING_KEYWORDS & schema.keys():
        return schema
    return schema | {"additionalProperties": False} if all(str(each) in named for each in required) else schema


def _closed_throughout(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_closed_throughout(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SUBSCHEMAS:
            result[keyword] = _closed_throughout(value)
        elif keyword in _NAMED_SUBSCHEMAS and isinstance(value, Mapping):
            result[keyword] = {name: _closed_throughout(each) for name, each in value.items()}
    return _closed(result)
