"""`aw-serve schema`: JSON Schemas with which editors complete and check agent files and case files."""

import json
from typing import Any

import click
from docstring_parser import parse_from_object
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from aw_serve.evals.cases import OUTCOMES, Case
from aw_serve.packs.agent_file import AgentFile

Schema = dict[str, Any]
_TEXT = {"type": ["string", "integer"]}
_BINDING = {"type": "object", "required": ["provider"], "not": {"required": ["model"]}}
_SHORT_FORMS: dict[str, Schema] = {
    **{model: {"type": "string"} for model in ("ToolRef", "GuardrailRef", "ScriptedAnswer", "ExpectedCall")},
    "KnowledgeSpec": {"type": "boolean"},
    "MemorySpec": {"const": False},
    "Embedding": _BINDING,
}
"""What a file may have in the place of each model. Validators accept these, so the models' types don't show them."""
_KEY_FORMS: dict[str, Schema] = {
    **{key: {"anyOf": [{"type": ["boolean", "null"]}, _BINDING]} for key in ("short_term", "long_term")},
    **{
        key: {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]}
        for key in ("never", "reply_has", "reply_lacks")
    },
    "outcome": {"enum": OUTCOMES},
    "user": _TEXT,
}
"""All that each of these keys may have."""


def descriptions(model: type[BaseModel]) -> dict[str, str]:
    """The docstring of each field that has one, on one line."""
    owners = (each for each in reversed(model.__mro__) if each.__module__.startswith("aw_"))
    fields = (field for owner in owners for field in parse_from_object(owner).params)
    return {field.arg_name: " ".join(field.description.split()) for field in fields if field.description}


class _ForEditors(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        found, model = super().model_schema(schema), schema["cls"]
        found.pop("description", None)  # A class's docstring is for those who read the code.
        keys = found["properties"]
        keys |= {key: {**form} for key, form in _KEY_FORMS.items() if key in keys}
        for key, description in descriptions(model).items():
            keys[key]["description"] = description
        if model is AgentFile:
            keys["$schema"] = {"type": "string"}
            del keys["agent_id"]["default"]
        return {"anyOf": [short, found]} if (short := _SHORT_FORMS.get(model.__name__)) else found

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _around(model: type[BaseModel], title: str, root: Schema) -> Schema:
    own = model.model_json_schema(schema_generator=_ForEditors)
    parts = own.pop("$defs") | {model.__name__: own}
    return {"$schema": GenerateJsonSchema.schema_dialect, "title": title, **root, "$defs": parts}


def agent_file_schema() -> Schema:
    agent = {"$ref": "#/$defs/AgentFile"}
    by_id = {"type": "object", "additionalProperties": agent, "properties": {"$schema": {"type": "string"}}}
    under_agents = {"type": "object", "properties": {"agents": by_id}, "required": ["agents"]}
    return _around(AgentFile, "An aw-serve agent file", {"anyOf": [agent, by_id, under_agents]})


def case_file_schema() -> Schema:
    cases = {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/Case"}}
    return _around(Case, "An aw-serve case file", cases)


SCHEMAS = {"agent": agent_file_schema, "case": case_file_schema}


def schema_text(kind: str) -> str:
    return json.dumps(SCHEMAS[kind](), indent=2) + "\n"


@click.command()
@click.argument("kind", type=click.Choice([*SCHEMAS]))
def schema(kind: str) -> None:
    """Print the JSON Schema of agent files or of case files, for your editor."""
    click.echo(schema_text(kind), nl=False)
