"""Opens a `.pt2` without running anything that it holds.

`torch.export.load` unpickles, evaluates sizes as Python, imports the modules that a file names, and pastes its names
into generated code. So the weights are read here as plain bytes, and the graph is checked before PyTorch sees it.
"""

import ast
import importlib
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.utils._sympy import functions as size_functions

from dynvm.errors import DynvmError, ModelError, UnsupportedError
from dynvm.frontend.torch.pytrees import keys_in
from dynvm.frontend.torch.scalars import function_named

_WORD = re.compile(r"[\w.+-]*")  # Names, paths of modules and versions are no more than this.
_TEXT = {"metadata", "as_string", "as_strings", "guards_code"}  # the fields that PyTorch treats only as data here
_SYMBOL = re.compile(r"[a-z]+\d+|zoo|oo|int_oo|true|false")
# The modules that define the operators of other libraries that have converters.
_DEFINED_IN = {"transformers": "transformers.integrations.moe"}


def open_archive(path: Path) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            root = zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/")
            graph = _checked(json.loads((root / "models/model.json").read_bytes()))
            parameters = _tensors(root / "data/weights", "model_weights_config.json")
            constants = _tensors(root / "data/constants", "model_constants_config.json")
        program = serialize._dict_to_dataclass(schema.ExportedProgram, graph)
        return serialize.ExportedProgramDeserializer().deserialize(program, parameters, constants, b"")
    except DynvmError as error:
        raise type(error)(f"cannot read {path}: {error}") from None
    except Exception as error:  # PyTorch raises whatever a damaged file happens to cause.
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}".splitlines()[0]
        raise ModelError(f"cannot read {path} as what torch.export.save writes: {cause}") from error


def _tensors(folder: zipfile.Path, listing: str) -> dict[str, torch.Tensor]:
    storages: dict[str, torch.Tensor] = {}
    tensors = {}
    for name, entry in json.loads((folder / listing).read_bytes())["config"].items():
        if entry["use_pickle"]:
            raise UnsupportedError(
                f"{name!r} is pickled, and unpickling can run any code"
                "\n  hint: if you trust the file, compile torch.export.load(path)"
            )
        meta = serialize._dict_to_dataclass(schema.TensorMeta, entry["tensor_meta"])
        dtype = serialize.deserialize_scalar_type(meta.dtype)
        if (file := entry["path_name"]) not in storages:
            data = bytearray((folder / file).read_bytes())
            storages[file] = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        shape, strides = ([size.as_int for size in each] for each in (meta.sizes, meta.strides))
        tensor = storages[file].view(dtype).as_strided(shape, strides, meta.storage_offset.as_int)
        tensors[_checked(name)] = torch.nn.Parameter(tensor, requires_grad=False) if entry["is_param"] else tensor
    return tensors


def _checked(item: Any, field: str = "") -> Any:
    """A part of the graph's JSON, with every tensor on the CPU and every container a plain one."""
    if field in _TEXT:
        return item
    if field in ("device", "as_device"):
        return {"type": "cpu", "index": None}
    if isinstance(item, dict):
        return {key: _checked(value, key) for key, value in item.items()}
    if isinstance(item, list):
        return [_checked(value, field) for value in item]
    if not isinstance(item, str):
        return item
    if field in ("in_spec", "out_spec"):
        protocol, tree = json.loads(item)
        return json.dumps([protocol, _plain(tree)])
    if field == "expr_str":
        _check_size(ast.parse(item, mode="eval").body)
    elif not _WORD.fullmatch(item):
        raise ModelError(f"{item!r} is no name")
    elif field in ("target", "as_operator"):
        _check_operator(item)
    return item


def _check_operator(target: str) -> None:
    match target.split("."):
        case ["torch", "ops", namespace, name, *overload] if len(overload) <= 1:
            if namespace in _DEFINED_IN and not hasattr(getattr(torch.ops, namespace), name):
                importlib.import_module(_DEFINED_IN[namespace])
            if namespace != "higher_order" and not hasattr(getattr(torch.ops, namespace), name):
                raise UnsupportedError(f"the operator {namespace}.{name} is unknown\n  hint: import its library first")
        case ["_operator" | "math" | "torch", name] if name == "getitem" or function_named(name):
            pass
        case _:
            raise UnsupportedError(f"the function {target} is not supported")


def _check_size(tree: ast.expr) -> None:
    """SymPy evaluates this text, and any string in it. It may only build an expression."""
    match tree:
        case ast.Constant(int() | float() | None):
            return
        case ast.Name(name) if _SYMBOL.fullmatch(name):
            return
        case ast.UnaryOp(_, operand):
            return _check_size(operand)
        case ast.Call(ast.Name(name), args, keywords) if _is_size_class(name):
            match name, args:
                case "Symbol" | "Float", [ast.Constant(str(text)), *others] if _WORD.fullmatch(text):
                    args = others
            for operand in *args, *(keyword.value for keyword in keywords):
                _check_size(operand)
            return
    raise ModelError(f"{ast.unparse(tree)!r} is no size")


def _is_size_class(name: str) -> bool:
    found = getattr(size_functions, name, None) or getattr(sympy, name, None)
    return name == "ExprCondPair" or (isinstance(found, type) and issubclass(found, sympy.Basic))


def _plain(tree: dict[str, Any]) -> dict[str, Any]:
    """A tree of arguments or results whose classes need no import."""
    if tree["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    children = list(map(_plain, tree["children_spec"]))
    context = tree["context"]
    if isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    keys = keys_in(context["dict_context"] if isinstance(context, dict) else context, len(children))
    if any(isinstance(key, str) and re.search(r"""['"\\\n]""", key) for key in keys):
        raise UnsupportedError(f"the keys {list(keys)} hold quotes or line breaks")
    if keys or (tree["type"] == "builtins.dict" and not children):
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    kind = "builtins.list" if tree["type"] == "builtins.list" else "builtins.tuple"
    return {"type": kind, "context": "null", "children_spec": children}
