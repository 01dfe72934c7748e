"""A tree of plain values to the typed model, by protobuf's JSON rules."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from enum import Enum
from functools import cache, partial
from types import GenericAlias, MappingProxyType
from typing import Any, TypeVar, get_args

import cattrs
from cattrs.gen import make_dict_structure_fn

from aks_node_agent.config.model import NodeConfig
from aks_node_agent.config.model.option import all_options, is_list, is_map, is_message, options_of
from aks_node_agent.config.secret import Base64, Base64Secret, Secret
from aks_node_agent.payload.dialects import scalars
from aks_node_agent.payload.findings import (
    Finding,
    closest,
    did_you_mean,
    error,
    quoted,
    shortened,
    warning,
)
from aks_node_agent.payload.limits import MAX_GUESSES

T = TypeVar("T")

_RETIRED_FIELDS = {
    "teleport_config",
    "tls_bootstrapping_config",
    "custom_aad_resource",
    "custom_aad_client_id",
    "secure_tls_bootstrapping_deadline",
}


def structure(tree: dict[str, Any], message: type[T]) -> tuple[T, list[Finding]]:
    """Read all that can be read, and give a finding for each of the rest. This uses `tree` up."""
    try:
        return _converter().structure(tree, message), []
    except cattrs.BaseValidationError as problem:
        findings = _weed_out(problem, tree, "", itertools.count())
    return _converter().structure(tree, message), findings


@cache
def spellings_in(message: type) -> dict[str, str]:
    """Each key that the message takes, with the field that it names."""
    return {key: option.name for option in options_of(message) for key in option.spellings}


@cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter()
    hooks: dict[type, Callable[[Any, Any], Any]] = {
        str: lambda value, _: scalars.text(value),
        bool: lambda value, _: scalars.truth(value),
        int: lambda value, _: scalars.integer(value),
        float: lambda value, _: scalars.number(value),
        Enum: scalars.enum_member,
        Secret: lambda value, _: Secret(scalars.text(value)),
        Base64: lambda value, _: Base64(scalars.base64_text(value)),
        Base64Secret: lambda value, _: Base64Secret(scalars.base64_text(value)),
    }
    for kind, hook in hooks.items():
        converter.register_structure_hook(kind, hook)
    converter.register_structure_hook_func(is_list, _list)
    converter.register_structure_hook_func(is_map, _map)
    converter.register_structure_hook_func(is_message, _message)
    return converter


def _list(value: Any, kind: Any) -> tuple[Any, ...]:
    if not isinstance(value, list):
        raise scalars.wrong_type(value, "a list", 'Write it as ["first", "second"].')
    return tuple(_converter().structure(value, GenericAlias(list, get_args(kind)[0])))  # type: ignore[arg-type]


def _map(value: Any, kind: Any) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise scalars.wrong_type(value, "an object", 'Write it as {"name": "value"}.')
    return MappingProxyType(_converter().structure(value, GenericAlias(dict, get_args(kind))))  # type: ignore[arg-type]


def _message(value: Any, message: type) -> Any:
    if not isinstance(value, dict):
        raise scalars.wrong_type(value, "an object", 'Write it as {"field": value}.')
    for key in [key for key in value if key in spellings_in(message) and value[key] is None]:
        del value[key]
    # A field's second spelling stays as it is, and so comes to light as an extra key.
    for key, name in spellings_in(message).items():
        if key in value and name not in value:
            value[name] = value.pop(key)
    return _reader_of(message)(value, message)


@cache
def _reader_of(message: type) -> Callable[[Any, Any], Any]:
    """Made on first use, since cattrs compiles each one and most payloads need few."""
    choices: dict[str, Any] = {
        option.name: cattrs.override(struct_hook=partial(scalars.choice, option))
        for option in options_of(message)
        if option.one_of
    }
    return make_dict_structure_fn(message, _converter(), _cattrs_forbid_extra_keys=True, **choices)


def _weed_out(problem: Exception, node: Any, path: str, strays: Iterator[int]) -> list[Finding]:
    """Turn cattrs' tree of errors into findings, and remove what they are about from `node`."""
    if isinstance(problem, scalars.Unreadable):
        return [replace(problem.finding, path=path)]
    if isinstance(problem, cattrs.ForbiddenExtraKeysError):
        keys = [key for key in node if key in problem.extra_fields]
        for key in keys:
            del node[key]
        return [_extra_key(path, key, problem.cl, next(strays) < MAX_GUESSES) for key in keys]
    if isinstance(problem, cattrs.ClassValidationError):
        in_fields, others = problem.group_exceptions()
        children = [(inner, note.name, _join(path, note.name)) for inner, note in in_fields]
    elif isinstance(problem, cattrs.IterableValidationError):
        in_entries, others = problem.group_exceptions()
        children = [(inner, note.index, f"{path}[{note.index!r}]") for inner, note in in_entries]  # type: ignore[misc]
    else:
        raise problem
    findings = [
        each for inner, key, at in children for each in _weed_out(inner, node[key], at, strays)
    ]
    for inner, key, _ in reversed(children):
        if isinstance(inner, scalars.Unreadable):
            del node[key]
    return findings + [each for inner in others for each in _weed_out(inner, node, path, strays)]


def _extra_key(parent: str, key: str, message: type, guess: bool) -> Finding:
    if name := spellings_in(message).get(key):
        hint = f"Remove {quoted(key)}, which is the same field."
        return error(_join(parent, name), "duplicate", "is given twice", hint)
    path = _join(parent, shortened(key))
    if key in _RETIRED_FIELDS:
        return warning(path, "retired", "this field is retired, and ignored")
    suggestion = _suggest(key, message) if guess else ""
    hint = "" if suggestion else "`aks-node-agent schema` lists the fields."
    return warning(path, "unknown-field", f"unknown field, ignored{did_you_mean(suggestion)}", hint)


def _suggest(key: str, message: type) -> str:
    """A field of this message that is spelt much like `key`, or else one in another message."""
    nearby = [option.name for option in options_of(message) if option.name != "carried"]
    everywhere = {
        option.name: path
        for path, option in all_options(NodeConfig)
        if not path.startswith("carried")
    }
    if key in everywhere:
        return everywhere[key] if "." in everywhere[key] else f"{key}, at the top level"
    return closest(key, nearby) or everywhere.get(closest(key, everywhere), "")


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
