"""A tool: an interface that checks arguments, and a function behind it."""

import dataclasses
import functools
import inspect
import json
import sqlite3
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jsonschema
import numpy as np
import pydantic
import referencing
from pydantic.json_schema import GenerateJsonSchema

from turnax.envs.kit.world import State

Effect = Literal["read", "write", "pay", "delete", "send"]
Function = Callable[..., Any]
Schema = Mapping[str, Any]

INJECTED = sqlite3.Connection, State, np.random.Generator  # parameters that the agent never sees


class ArgumentError(ValueError):
    """The message says which argument is wrong, for the agent to read."""


@dataclasses.dataclass(frozen=True)
class Interface:
    name: str
    description: str
    parameters: Schema
    # From JSON arguments to the function's keywords. It raises `ArgumentError`.
    validate: Callable[[dict[str, Any]], dict[str, Any]]

    @property
    def schema(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self.parameters}}


@dataclasses.dataclass(frozen=True)
class Tool:
    """Made by `tool` or `replay`. Calling it calls its function."""

    interface: Interface
    function: Function
    effect: Effect
    injected: Mapping[str, type]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def needs_confirmation(self) -> bool:
        return self.effect not in ("read", "write")

    def shows(self, write: "Tool") -> bool:
        """Whether this is a read of the database or the state that `write` changes."""
        changed = set(write.injected.values()) - {np.random.Generator}
        return self.effect == "read" and (not changed or bool(changed & {*self.injected.values()}))


def tool(
    function: Function | None = None,
    *,
    effect: Effect | None = None,
    interface: Function | Schema | None = None,
) -> Any:
    """Makes a typed function a tool, directly or as a decorator.

    With `interface`, a production function or its JSON schema, the agent sees that, and `function`
    is the simplified logic behind it. The production function is never called.
    """
    if effect not in (None, *typing.get_args(Effect)):
        raise ValueError(f"effect is one of {', '.join(typing.get_args(Effect))}, not {effect!r}")
    if function is None:
        return functools.partial(tool, effect=effect, interface=interface)
    if not callable(function):
        raise TypeError(f"a tool is a function, not {function!r}")
    if isinstance(function, Tool):
        effect, interface = effect or function.effect, interface or function
        function = function.function
    if hasattr(_innermost(function), "is_live"):
        raise ValueError("a recording function calls a live system. Give the agent replay(...)")
    injected = {name: hint for name, hint in _hints(function).items() if hint in INJECTED}
    shown = interface_of(function if interface is None else interface)
    try:
        keywords = [*shown.parameters.get("properties", ()), *injected]
        inspect.signature(function).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(f"the function behind {shown.name} does not fit it: {error}") from None
    return Tool(shown, function, effect or "read", injected)


def interface_of(source: Function | Schema) -> Interface:
    if isinstance(source, Tool):
        return source.interface
    return _from_schema(source) if isinstance(source, Mapping) else _from_signature(source)


def read_schema(schema: Any) -> tuple[str, str, Schema]:
    """A tool's name, description and parameters, as OpenAI, Anthropic, Bedrock or MCP has them."""
    if isinstance(schema, Mapping):
        schema = schema.get("function", schema.get("toolSpec", schema))
    if not isinstance(schema, Mapping) or not isinstance(name := schema.get("name"), str):
        raise ValueError("a tool's schema must be an object with a name")
    keys = "parameters", "input_schema", "inputSchema"
    parameters = next((schema[key] for key in keys if key in schema), {"type": "object"})
    if isinstance(parameters, Mapping):
        parameters = parameters.get("json", parameters)
    try:
        _validator_for(parameters).check_schema(parameters)
    except jsonschema.SchemaError as error:
        where = ".".join(map(str, error.absolute_path))
        raise ValueError(f"the schema of {name} is invalid at {where}: {error.message}") from None
    if not isinstance(parameters, Mapping):
        raise ValueError(f"the parameters of {name} must be an object")
    return name, str(schema.get("description") or ""), parameters


def _validator_for(parameters: Any) -> Any:
    default = jsonschema.Draft7Validator
    named = isinstance(parameters, Mapping) and isinstance(parameters.get("$schema"), str)
    return jsonschema.validators.validator_for(parameters, default) if named else default


def _from_schema(schema: Schema) -> Interface:
    name, description, parameters = read_schema(schema)
    # With a registry of its own, the validator never fetches a remote $ref.
    validator = _validator_for(parameters)(parameters, registry=referencing.Registry())

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        errors = [
            (error.absolute_path, error.message) for error in validator.iter_errors(arguments)
        ]
        if errors:
            raise ArgumentError(_explained(errors))
        return arguments

    return Interface(name, description, parameters, validate)


def _from_signature(function: Function) -> Interface:
    name, hints = getattr(function, "__name__", ""), _hints(function)
    if not name.isidentifier():
        raise TypeError(f"a tool needs a name: define it with def, or give {function} an interface")
    own = [
        p for p in inspect.signature(function).parameters.values()
        if hints.get(p.name) not in INJECTED
    ]  # fmt: skip
    for p in own:
        if p.name not in hints or p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise TypeError(f"{name}({p}): a tool's parameters are named, and have annotations")

    def keywords(**arguments: Any) -> dict[str, Any]:
        return arguments

    shown = [p.replace(kind=p.KEYWORD_ONLY, annotation=hints[p.name]) for p in own]
    keywords.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    keywords.__annotations__ = {p.name: p.annotation for p in shown}
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(keywords)  # type: ignore[arg-type]
        parameters = adapter.json_schema(schema_generator=_WithoutTitles)
    except pydantic.PydanticUserError as error:
        raise TypeError(f"{name} has a parameter that JSON cannot give: {error.message}") from None

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return dict(adapter.validate_json(json.dumps(arguments), strict=True))
        except pydantic.ValidationError as error:
            raise ArgumentError(
                _explained([(e["loc"], e["msg"]) for e in error.errors()])
            ) from None

    return Interface(name, inspect.getdoc(function) or "", parameters, validate)


def _innermost(function: Function) -> Function:
    return _innermost(function.func) if isinstance(function, functools.partial) else function


def _hints(function: Function) -> dict[str, Any]:
    function = _innermost(function)
    target = function if inspect.isroutine(function) else type(function).__call__
    hints = typing.get_type_hints(target, include_extras=True)
    return {name: hint for name, hint in hints.items() if name != "return"}


def _explained(errors: list[tuple[Any, str]]) -> str:
    return "; ".join(
        f"{'.'.join(map(str, path))}: {text}".lstrip(": ") for path, text in errors[:3]
    )


class _WithoutTitles(GenerateJsonSchema):
    """They repeat the names, and cost the agent tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
