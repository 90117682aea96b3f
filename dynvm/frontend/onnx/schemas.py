"""What inputs and attributes each version of an operator takes.

Asking ONNX means importing all of it, so its answers are cached, under the hash of the library that holds them.
"""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from dynvm.frontend.onnx.protos import find_in_onnx
from dynvm.system import cache


class Schema(NamedTuple):
    min_inputs: int
    max_inputs: int
    optional_inputs: list[bool]  # The last of these holds for any further inputs too.
    attributes: dict[str, int]  # each one's type, as `AttributeProto` numbers them
    required: list[str]  # among the attributes


@functools.cache
def schema_for(op_type: str, opset: int, domain: str = "") -> Schema | None:
    """The version of an operator that is in force in `opset`, if ONNX has one."""
    versions = _table().get(f"{domain}.{op_type}", [])
    return next((Schema(*fields) for since, fields in reversed(versions) if since <= opset), None)


@functools.cache
def _table() -> dict[str, list[tuple[int, Schema]]]:
    library = cache.file_digest(Path(str(find_in_onnx("onnx_cpp2py_export").origin)))
    return json.loads(cache.cached(cache.digest("schemas", library, Path(__file__).read_bytes()), _ask_onnx))


def _ask_onnx() -> bytes:
    """For each operator, its versions from the oldest on, each after the opset that brought it."""
    import onnx

    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    kinds = dict(onnx.AttributeProto.AttributeType.items())
    table: dict[str, list[tuple[int, Schema]]] = {}
    for each in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda each: each.since_version):
        attributes = each.attributes
        schema = Schema(
            each.min_input,
            each.max_input,
            [parameter.option == optional for parameter in each.inputs],
            {name: kinds[str(attribute.type).rpartition(".")[2]] for name, attribute in attributes.items()},
            [name for name, attribute in attributes.items() if attribute.required],
        )
        table.setdefault(f"{each.domain}.{each.name}", []).append((each.since_version, schema))
    return json.dumps(table).encode()
