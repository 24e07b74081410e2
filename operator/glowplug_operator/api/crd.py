"""Builds the CustomResourceDefinition from the models in `types`."""

from pydantic import BaseModel

from glowplug_operator.api import names, types
from glowplug_operator.api.types import Json

_KEPT = {
    *("type", "description", "default", "enum", "format", "pattern", "required"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "maxProperties", "not"),
}


def _convert(node: Json, definitions: Json) -> Json:
    """Converts pydantic's JSON schema to the structural one that a CRD needs, or raises ValueError."""
    node = {key: value for key, value in node.items() if key != "title" and value is not None}
    if reference := node.pop("$ref", None):
        # A field's description wins over its model's docstring, which is written for developers.
        target = definitions[reference.rpartition("/")[2]]
        return _convert({**target, "description": None, **node}, definitions)
    if choices := [choice for choice in node.pop("anyOf", []) if choice != {"type": "null"}]:
        if len(choices) == 1:
            return _convert(choices[0] | node, definitions)
        if choices != [{"type": "integer"}, {"type": "string"}]:
            raise ValueError(f"a CRD cannot express the union {choices}")
        node["x-kubernetes-int-or-string"] = True

    schema: Json = {}
    for key, value in node.items():
        if key == "properties":
            schema[key] = {name: _convert(field, definitions) for name, field in value.items()}
            for name, field in schema[key].items():
                # The API server applies the defaults of an absent object's fields only if it has one itself.
                is_implied = name not in node.get("required", []) and "default" not in value[name]
                if "properties" in field and "required" not in field and is_implied:
                    field["default"] = {}
        elif key == "items":
            schema[key] = _convert(value, definitions)
        elif key == "additionalProperties":
            if isinstance(value, dict):
                schema[key] = _convert(value, definitions)
            elif value:
                schema["x-kubernetes-preserve-unknown-fields"] = True
        elif key in _KEPT or key.startswith("x-kubernetes-"):
            schema[key] = value
        else:
            raise ValueError(f"this generator cannot express the keyword {key} in a CRD")
    return dict(sorted(schema.items(), key=lambda pair: pair[0] in ("properties", "items")))


def structural_schema(model: type[BaseModel]) -> Json:
    schema = model.model_json_schema()
    return _convert(schema, schema.pop("$defs", {}))


def _column(name: str, kind: str, path: str, *, wide: bool = False) -> Json:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


def _condition(kind: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{kind}")].{field}'


def definition() -> Json:
    status = structural_schema(types.Status)
    for field in status["properties"].values():
        field.pop("default", None)
    # Tools that read health take a resource with no status for a settled one.
    status["default"] = {"observedGeneration": -1}
    schema = {
        "type": "object",
        "description": "vLLM pods that are Ready only when they are warm, and a Service in front of them.",
        "required": ["spec"],
        "x-kubernetes-validations": [
            {"rule": f"self.metadata.name.matches('{types.NAME_PATTERN}')", "message": types.NAME_RULE},
            {
                "rule": "!has(self.spec.nodes) || self.spec.nodes == 1 || "
                f"size(self.metadata.name) <= {types.MAX_GROUP_NAME}",
                "message": types.GROUP_NAME_RULE,
            },
        ],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": {"description": "What to run.", **structural_schema(types.Spec)},
            "status": {"description": "What is running.", **status},
        },
    }
    version = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "additionalPrinterColumns": [
            _column("Ready", "string", _condition("Ready", "status")),
            _column("Status", "string", _condition("Ready", "reason")),
            _column("Desired", "integer", ".spec.replicas"),
            _column("Serving", "integer", ".status.readyReplicas"),
            _column("Drifting", "string", _condition("Drifting", "status")),
            _column("Age", "date", ".metadata.creationTimestamp"),
            _column("Model", "string", ".spec.model", wide=True),
            _column("Message", "string", _condition("Ready", "message"), wide=True),
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names.PLURAL}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": names.KIND,
                "listKind": f"{names.KIND}List",
                "plural": names.PLURAL,
                "singular": names.KIND.lower(),
                "shortNames": [names.SHORT_NAME],
            },
            "versions": [version],
        },
    }
