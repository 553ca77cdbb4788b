"""Checks a custom resource against its project's own CustomResourceDefinition.

The projects publish these only in their repositories and releases. Set CRD_DOCUMENTS to a folder that holds them, as
YAML files of any name. Without it, the tests that need one are skipped. Rules written in CEL are not checked: only an
API server runs those.
"""

import os
from functools import cache
from pathlib import Path
from typing import Any

import jsonschema
import pytest
import yaml

from support import Json


def check(resource: Json) -> None:
    """Fails with each fault, an unknown field included."""
    found = faults(resource)
    assert not found, f"not a valid {resource['kind']}:\n" + "\n".join(found)


def faults(resource: Json) -> list[str]:
    folder = os.environ.get("CRD_DOCUMENTS")
    if not folder:
        pytest.skip("CRD_DOCUMENTS names no folder of CustomResourceDefinitions")
    kind = (resource["apiVersion"], resource["kind"])
    schemas = _schemas(Path(folder))
    assert kind in schemas, f"{folder} has no CustomResourceDefinition that serves {kind}"
    schema = _strict(schemas[kind])
    # The API server checks these itself, so a definition says little or nothing of them.
    body = {name: value for name, value in resource.items() if name not in ("apiVersion", "kind", "metadata")}
    schema["required"] = [name for name in schema.get("required", []) if name != "metadata"]
    # OpenAPI 3.0's schemas are closest to this draft.
    return [f"{it.json_path}: {it.message}" for it in jsonschema.Draft4Validator(schema).iter_errors(body)]


@cache
def _schemas(folder: Path) -> dict[tuple[str, str], Json]:
    schemas = {}
    for path in sorted(folder.rglob("*.y*ml")):
        for document in yaml.load_all(path.read_text(), _Loader):
            if document and document.get("kind") == "CustomResourceDefinition":
                spec = document["spec"]
                for version in filter(lambda it: it["served"], spec["versions"]):
                    kind = (f"{spec['group']}/{version['name']}", spec["names"]["kind"])
                    schemas[kind] = version["schema"]["openAPIV3Schema"]
    return schemas


class _Loader(yaml.CSafeLoader):
    """Reads a bare `=`, which the Prometheus Operator's enums have, as the text that it is."""


_Loader.add_constructor("tag:yaml.org,2002:value", _Loader.construct_yaml_str)


def _strict(schema: Json) -> Json:
    """The JSON Schema that means what this one means to `kubectl apply`, which refuses unknown fields."""
    strict: dict[str, Any] = dict(schema)
    if "properties" in schema:
        strict["properties"] = {name: _strict(it) for name, it in schema["properties"].items()}
        strict.setdefault("additionalProperties", schema.get("x-kubernetes-preserve-unknown-fields", False))
    for nested in ("items", "additionalProperties"):
        if isinstance(schema.get(nested), dict):
            strict[nested] = _strict(schema[nested])
    if schema.get("nullable") and "type" in schema:
        strict["type"] = [schema["type"], "null"]
    return strict
