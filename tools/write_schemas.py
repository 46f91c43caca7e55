"""Write docs/schemas/ from the classes that read the stored files."""

import json
from pathlib import Path
from typing import Any, get_args

from muonbench.checkpoint import STATE_VERSION
from muonbench.formats.documents import Document
from muonbench.formats.manifest import Manifest, RunInfo
from muonbench.formats.metrics import Kind
from muonbench.formats.record import Record
from muonbench.formats.tuning import TuningResult

DOCUMENTS = {"manifest": Manifest, "run": RunInfo, "record": Record, "tuning": TuningResult}
_SHARE = {"type": "number", "minimum": 0, "maximum": 1}
_RECORD_SUMMARY = {
    "samples": {"type": "integer"},
    "clean_accuracy": _SHARE,
    "robust_accuracy": {"type": "object", "additionalProperties": _SHARE},
    "complete": {"type": "boolean"},
}
_METRIC = {
    "name": {"type": "string"},
    "title": {"type": "string"},
    "kind": {"enum": get_args(Kind)},
    "accuracy": _SHARE,
}
_METRICS = {"type": "array", "items": {"type": "object", "properties": _METRIC}}


def _only(key: str, value: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": {key: value}, "required": [key], "additionalProperties": False}


def state_schema() -> dict[str, Any]:
    node = {"$ref": "#/$defs/node"}
    nodes = {"type": "array", "items": node}
    fields = {
        "format": {"const": "muonbench.state"},
        "version": {"const": str(STATE_VERSION)},
        "crc32": {"type": "string", "pattern": "^[0-9a-f]{8}$"},
        "tree": {"type": "string", "contentMediaType": "application/json", "contentSchema": node},
    }
    kinds = [
        {"type": ["null", "boolean", "number", "string"]},
        nodes,
        _only("tuple", nodes),
        _only("dict", {"type": "array", "items": nodes | {"minItems": 2, "maxItems": 2}}),
        _only("tensor", {"type": "string", "description": "The name of a tensor in the file."}),
        _only("dtype", {"type": "string"}),
    ]
    return {
        "title": "The metadata in the header of a state file",
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "$defs": {"node": {"anyOf": kinds}},
    }


def document_schema(kind: type[Document]) -> dict[str, Any]:
    schema = kind.model_json_schema()
    added = {"format": {"const": kind.FORMAT}, "version": {"enum": list(range(1, kind.VERSION + 1))}}
    added |= _RECORD_SUMMARY if kind is Record else {}
    for field in schema.get("$defs", {}).get("Outcomes", {}).get("properties", {}).values():
        if field.get("default") == 0:  # The empty mask, as it is stored.
            field["default"] = ""
    optional = {"metrics": _METRICS} if kind is Record else {}
    return schema | {"properties": added | optional | schema["properties"], "required": [*added, *schema["required"]]}


if __name__ == "__main__":
    schemas = {name: document_schema(kind) for name, kind in DOCUMENTS.items()} | {"state": state_schema()}
    for name, schema in schemas.items():
        content = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema
        Path(f"docs/schemas/{name}.json").write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8")
