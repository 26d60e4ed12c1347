"""A tool call's arguments as plain JSON: their defaults, edits to them, and the schema that they follow."""

from collections.abc import Callable
from typing import Any

Arguments = dict[str, Any]


def merged(base: Any, changes: Any) -> Any:
    """Merge objects at every depth. Any other value, a list or null included, replaces the old value."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {name: merged(base.get(name), value) for name, value in changes.items()}


def with_defaults(value: Any, schema: Any, root: Arguments) -> Any:
    """Add the defaults that a schema states. A null is left out, since many schemas refuse their own."""
    fitting = [form for form in forms(schema, root) if form.get("type") != "null"]
    if len(fitting) != 1:
        return value
    if isinstance(value, list):
        return [with_defaults(item, fitting[0].get("items"), root) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {
        name: field for name, field in fitting[0].get("properties", {}).items() if isinstance(field, dict)
    }
    given = {name: with_defaults(item, fields.get(name), root) for name, item in value.items()}
    absent = [
        name for name, field in fields.items() if name not in value and field.get("default") is not None
    ]
    return given | {name: fields[name]["default"] for name in absent}


def with_shown_defaults(written: Any, shown: Any, today: Any) -> Any:
    """The smallest change to the `written` arguments that makes the tool get `shown` and not `today`.

    Passing every default would be simpler, but a tool may treat a field that is set differently from one that
    isn't.
    """
    if shown == today:
        return written
    if not all(isinstance(each, dict) for each in (written, shown, today)):
        return shown
    differing = [name for name in shown if name not in today or shown[name] != today[name]]
    return written | {
        name: with_shown_defaults(written[name], shown[name], today.get(name))
        if name in written
        else shown[name]
        for name in differing
    }


def unknown_key(changes: Any, kept: Any, schema: Any, root: Arguments) -> str | None:
    """The path of an edit's first key that the schema lacks, or that isn't among the arguments that are `kept`."""
    if isinstance(changes, list) and isinstance(kept, list):
        items = next((form["items"] for form in forms(schema, root) if "items" in form), None)
        inner = {
            str(n): (item, other, items) for n, (item, other) in enumerate(zip(changes, kept, strict=False))
        }
    elif isinstance(changes, dict) and isinstance(kept, dict):
        fields = {name: _field(name, forms(schema, root)) for name in changes}
        if unknown := [name for name in changes if name not in kept or fields[name] is False]:
            return str(unknown[0])
        inner = {name: (changes[name], kept[name], fields[name]) for name in changes}
    else:
        return None
    for name, parts in inner.items():
        if (path := unknown_key(*parts, root)) is not None:
            return f"{name}.{path}"
    return None


def _field(name: str, choices: list[Arguments]) -> Any:
    """The schema of an object's field, or False. An object that lists its fields has no others, unless it says so."""
    for form in choices:
        if name in form.get("properties", ()):
            return form["properties"][name]
    for form in (form for form in choices if "object" in types_of(form) or "type" not in form):
        others = form.get("additionalProperties", "properties" not in form)
        if others is not False or form.get("patternProperties"):
            return others or True
    return False


def mapped(value: Any, schema: Any, root: Arguments, change: Callable[[Any, list[Arguments]], Any]) -> Any:
    """Apply `change` to each value, outermost first, with the schema's alternatives for that value."""
    value = change(value, choices := forms(schema, root))
    if isinstance(value, dict):
        return {name: mapped(item, _field(name, choices), root, change) for name, item in value.items()}
    if isinstance(value, list):
        return [mapped(item, _item(place, choices), root, change) for place, item in enumerate(value)]
    return value


def _item(place: int, choices: list[Arguments]) -> Any:
    for form in choices:
        if place < len(form.get("prefixItems", ())):
            return form["prefixItems"][place]
    return next((form["items"] for form in choices if "items" in form), None)


def forms_at(path: list[str], root: Arguments) -> list[Arguments]:
    """The alternatives that a schema offers for an argument, or for a field inside an argument."""
    choices = forms(root, root)
    for name in path:
        choices = forms(_field(name, choices), root)
    return choices


def forms(schema: Any, root: Arguments, depth: int = 0) -> list[Arguments]:
    """The alternatives that a schema offers, with references followed."""
    if not isinstance(schema, dict) or depth > 8:
        return [{}]
    if isinstance(ref := schema.get("$ref"), str):
        section, _, name = ref.removeprefix("#/").partition("/")
        return forms(root.get(section, {}).get(name), root, depth + 1)
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        own = [schema] if "properties" in schema else []
        return own + [form for choice in choices for form in forms(choice, root, depth + 1)]
    return [schema]


def all_types(choices: list[Arguments]) -> set[str | None]:
    """The JSON types of the alternatives. None stands for an alternative that names no type."""
    return {kind for form in choices for kind in types_of(form)}


def types_of(form: Arguments) -> list[str | None]:
    kind = form.get("type")
    return kind if isinstance(kind, list) else [kind]
