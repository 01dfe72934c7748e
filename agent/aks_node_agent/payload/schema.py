"""The JSON Schema of AKSNodeConfig, made from the model. Like `--strict`, it allows no strays."""

from enum import Enum
from typing import Any, get_args

from aks_node_agent.config.model import Carried, NodeConfig
from aks_node_agent.config.model.option import Option, is_list, is_map, is_message, options_of
from aks_node_agent.config.secret import Base64, Base64Secret
from aks_node_agent.payload.dialects.scalars import INT32, NUMBER, enum_name

Schema = dict[str, Any]


def json_schema() -> Schema:
    definitions: dict[str, Schema] = {}
    root = _message(NodeConfig, definitions)
    root["properties"]["version"] |= {"type": "string", "enum": ["v1", "v0"]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "AKSNodeConfig",
        **root,
        "required": ["version"],
        "$defs": definitions,
    }


def _message(message: type, definitions: dict[str, Schema]) -> Schema:
    properties: Schema = {}
    for declared in options_of(message):
        if declared.kind is not Carried:
            field = _field(declared, definitions)
            properties |= {spelling: {**field} for spelling in declared.spellings}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _field(declared: Option, definitions: dict[str, Schema]) -> Schema:
    schema = _value(declared.kind, definitions)
    if declared.one_of:
        schema["enum"] = ["", *declared.one_of]
    if declared.between:
        schema["minimum"], schema["maximum"] = declared.between
    # Any field may be null, which is the same as leaving it out.
    if "$ref" in schema:
        schema = {"anyOf": [schema, {"type": "null"}]}
    else:
        schema["type"] = [*schema["type"], "null"]
        if "enum" in schema:
            schema["enum"].append(None)
    return {"description": declared.meaning, **schema}


def _value(kind: Any, definitions: dict[str, Schema]) -> Schema:
    if is_message(kind):
        definitions[kind.__name__] = _message(kind, definitions)
        return {"$ref": f"#/$defs/{kind.__name__}"}
    if is_list(kind):
        return {"type": ["array"], "items": _value(get_args(kind)[0], definitions)}
    if is_map(kind):
        return {"type": ["object"], "additionalProperties": _value(get_args(kind)[1], definitions)}
    if issubclass(kind, Enum):
        values = [*map(enum_name, kind), *(member.value for member in kind)]
        return {"type": ["string", "integer"], "enum": values}
    numeric = {"pattern": f"^{NUMBER}$"}
    encoded = {"type": ["string"], "contentEncoding": "base64"}
    scalars: dict[type, Schema] = {
        bool: {"type": ["boolean"]},
        int: {"type": ["integer", "string"], **numeric, "minimum": INT32[0], "maximum": INT32[-1]},
        float: {"type": ["number", "string"], **numeric},
        Base64: encoded,
        Base64Secret: encoded,
    }
    return scalars.get(kind, {"type": ["string"]})
