"""A decoder of the shape of SmolLM2-135M with random 4-bit weights, which take as long as trained ones.

The ONNX file has the operators that ONNX Runtime GenAI's builder writes. The GGUF file is for llama.cpp.
"""

import json
from pathlib import Path

import numpy as np

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, DEPTH, VOCABULARY, CONTEXT = 30, 576, 1536, 9, 3, 64, 49152, 4096
BLOCK, EPSILON = 32, 1e-5
STATE = {f"past.{n}.{kind}": f"present.{n}.{kind}" for n in range(LAYERS) for kind in ("key", "value")}


def write_onnx(path: Path) -> None:
    import onnx
    from onnx import TensorProto, helper

    rng = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def weight(array: np.ndarray) -> str:
        weights.append(onnx.numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def node(op: str, *inputs: str, outputs: tuple[str, ...] = (), **attributes: int | float) -> str:
        domain = "" if onnx.defs.has(op) or op == "SimplifiedLayerNormalization" else "com.microsoft"
        nodes.append(helper.make_node(op, inputs, outputs or [f"v{len(nodes)}"], None, None, domain, **attributes))
        return nodes[-1].output[0]

    def matrix(rows: int, columns: int) -> tuple[str, str]:
        levels = rng.integers(1, 16, (2, columns, rows // BLOCK, BLOCK // 2), np.uint8)
        scales = np.full((columns, rows // BLOCK), 0.1 * rows**-0.5, np.float32)
        return weight(levels[0] | levels[1] << 4), weight(scales)

    def product(x: str, rows: int, columns: int, given: tuple[str, ...] = (), outputs: tuple[str, ...] = ()) -> str:
        parts = given or matrix(rows, columns)
        return node("MatMulNBits", x, *parts, outputs=outputs, K=rows, N=columns, block_size=BLOCK, accuracy_level=4)

    def add_and_normalise(x: str, update: str) -> tuple[str, str]:
        outputs = f"normal{len(nodes)}", "", "", f"sum{len(nodes)}"
        node("SkipSimplifiedLayerNormalization", x, update, gain, outputs=outputs, epsilon=EPSILON)
        return outputs[3], outputs[0]

    gain = weight(np.ones(WIDTH, np.float32))
    angles = np.outer(np.arange(CONTEXT), 1e5 ** -(np.arange(0, DEPTH, 2) / DEPTH))
    rotation = [weight(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]
    one = weight(np.array([1]))
    last = node("Cast", node("Sub", node("ReduceSum", "attention_mask", one, keepdims=0), one), to=TensorProto.INT32)
    total = node("Cast", node("Gather", node("Shape", "attention_mask"), weight(np.array(1))), to=TensorProto.INT32)
    table = matrix(WIDTH, VOCABULARY)
    flat_table = node("Reshape", table[0], weight(np.array([VOCABULARY, WIDTH // 2])))
    x = node("GatherBlockQuantized", flat_table, "input_ids", table[1], block_size=BLOCK)
    normal = node("SimplifiedLayerNormalization", x, gain, epsilon=EPSILON)
    for n in range(LAYERS):
        qkv = product(normal, WIDTH, (HEADS + 2 * KV_HEADS) * DEPTH)
        inputs = qkv, "", "", f"past.{n}.key", f"past.{n}.value", last, total, *rotation
        outputs = f"mixed{n}", f"present.{n}.key", f"present.{n}.value"
        mixed = node(
            "GroupQueryAttention", *inputs, outputs=outputs, num_heads=HEADS, kv_num_heads=KV_HEADS, do_rotary=1
        )
        x, normal = add_and_normalise(x, product(mixed, WIDTH, WIDTH))
        gate, up = product(normal, WIDTH, HIDDEN), product(normal, WIDTH, HIDDEN)
        gated = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        x, normal = add_and_normalise(x, product(gated, HIDDEN, WIDTH))
    product(normal, WIDTH, VOCABULARY, table, ("logits",))

    declare = helper.make_tensor_value_info
    given = [declare(name, TensorProto.INT64, ["batch", name + "_length"]) for name in ("input_ids", "attention_mask")]
    given += [declare(name, TensorProto.FLOAT, ["batch", KV_HEADS, "past", DEPTH]) for name in STATE]
    results = [declare("logits", TensorProto.FLOAT, ["batch", "input_ids_length", VOCABULARY])]
    results += [declare(name, TensorProto.FLOAT, ["batch", KV_HEADS, "total", DEPTH]) for name in STATE.values()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "decoder", given, results, weights)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def write_genai_config(model: Path, threads: int) -> None:
    """GenAI opens the folder of `model`, and finds this there."""
    decoder = {
        "filename": model.name,
        "session_options": {"intra_op_num_threads": threads},
        "inputs": {"past_key_names": "past.%d.key", "past_value_names": "past.%d.value"},
        "hidden_size": WIDTH,
        "head_size": DEPTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": LAYERS,
    }
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    settings = {"type": "llama", "context_length": CONTEXT, "decoder": decoder, **tokens}
    config = {"model": settings, "search": {"past_present_share_buffer": True}}
    model.with_name("genai_config.json").write_text(json.dumps(config), encoding="utf-8")


def write_gguf(path: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(CONTEXT)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(EPSILON)
    norms = ["output_norm", *(f"blk.{n}.{part}_norm" for n in range(LAYERS) for part in ("attn", "ffn"))]
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    shapes = {"token_embd": (VOCABULARY, WIDTH)}
    for n in range(LAYERS):
        shapes |= {f"blk.{n}.attn_{part}": (WIDTH, WIDTH) for part in ("q", "output")}
        shapes |= {f"blk.{n}.attn_{part}": (KV_HEADS * DEPTH, WIDTH) for part in "kv"}
        shapes |= {f"blk.{n}.ffn_{part}": (HIDDEN, WIDTH) for part in ("gate", "up")}
        shapes[f"blk.{n}.ffn_down"] = WIDTH, HIDDEN
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.Q4_0
    for name, shape in shapes.items():
        floats = rng.standard_normal(shape, np.float32) / 50
        writer.add_tensor(f"{name}.weight", gguf.quants.quantize(floats, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
