"""The JSON Schema of a recipe file. It allows the short forms that the models expand before they validate."""

from typing import Any

from sft_core.config.recipe import Recipe


def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    definitions = schema["$defs"]
    definitions["Source"] = {"anyOf": [{"type": "string", "description": "A path."}, definitions["Source"]]}
    for name in ("lora_targets", "report_to"):
        listed = definitions["Training"]["properties"][name]
        definitions["Training"]["properties"][name] = {"anyOf": [{"type": "string"}, listed]}
    for part in (schema, definitions["Training"]):  # Options on the command line may give these.
        del part["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
