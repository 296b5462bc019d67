"""Writes checkpoints from each format's description, with random codes, and says which values they mean."""

import json
from functools import partial
from zlib import crc32

import numpy as np
import torch
from families import GROUPED, causal_model
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ORDERS = torch.Generator()  # A module's matrices of one depth share their activation order.
DENSE = GROUPED | {"intermediate_size": 160, "tie_word_embeddings": False}  # 160 is no multiple of a group of 64


def words(values, bits, order=None):
    """Along the last axis, with the first value in the lowest bits."""
    per_word = 32 // bits
    grouped = torch.nn.functional.pad(values, (0, -values.shape[-1] % per_word)).unflatten(-1, (-1, per_word))
    return (grouped[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def random_integers(shape, bits, group, shuffled=False):
    rows, depth = shape
    groups = torch.arange(depth) // (group if group > 0 else depth)
    groups = groups[torch.randperm(depth, generator=ORDERS)] if shuffled else groups
    codes, zeros = torch.randint(1 << bits, shape), torch.randint(1 << bits, (rows, groups.max() + 1))
    scales = ((torch.rand(zeros.shape) + 1) / (depth**0.5 * (1 << bits))).half()
    return codes, zeros, scales, groups


def meaning(codes, zeros, scales, groups):
    return (codes - zeros[:, groups]) * scales[:, groups].double()


def gptq(shape, bits=4, group=64, shuffled=False, stored_zeros=words):
    codes, zeros, scales, groups = parts = random_integers(shape, bits, group, shuffled)
    packed = {"qweight": words(codes, bits).T, "qzeros": stored_zeros(zeros.T, bits), "scales": scales.T}
    return packed | {"g_idx": groups.int(), "bias": torch.zeros(shape[0])}, meaning(*parts)


def less_one_in_each(zeros, bits):
    return words((zeros - 1) % (1 << bits), bits)


def less_one_in_the_word(zeros, bits):
    return words(zeros, bits) - words(torch.ones_like(zeros), bits)


def awq(shape):
    codes, zeros, scales, _ = parts = random_integers(shape, 4, 32)
    packed = partial(words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": packed(codes.T), "qzeros": packed(zeros.T), "scales": scales.T}, meaning(*parts)


def packed_integers(shape, bits, group, symmetric, shuffled=False):
    codes, zeros, scales, groups = random_integers(shape, bits, group, shuffled)
    zeros = torch.full_like(zeros, 1 << bits - 1) if symmetric else zeros
    stored = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    stored |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    return stored | ({"weight_g_idx": groups.int()} if shuffled else {}), meaning(codes, zeros, scales, groups)


def fp8(shape, block, name="weight_scale"):
    codes = (torch.randn(shape) * 50).to(FP8)
    block = [size or extent for size, extent in zip(block, shape, strict=True)]
    scales = (torch.rand(-(-shape[0] // block[0]), -(-shape[1] // block[1])) + 1) / (75 * shape[1] ** 0.5)
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
    return {"weight": codes, name: scales, "input_scale": torch.ones(1)}, codes.double() * spread


def random_fp4(shape):
    codes = torch.randint(16, shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), FP4[codes].double()


def nvfp4(shape):
    (packed, values), divisor = random_fp4(shape), (torch.rand(1) + 1) * 200 * shape[1] ** 0.5
    scales = (torch.rand(shape[0], shape[1] // 16) * 100 + 50).to(FP8)
    stored = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": divisor}
    return stored, values * (scales.double() / divisor).repeat_interleave(16, 1)


def mxfp4(shape):
    (packed, values), exponents = random_fp4(shape), torch.randint(121, 124, (*shape[:-1], shape[-1] // 32))
    return packed, exponents.byte(), values * (2.0 ** (exponents - 127)).repeat_interleave(32, -1)


def nf4(shape):
    codes, table, blocks = torch.randint(16, [shape.numel()]), torch.randn(16), shape.numel() // 64
    scale_codes, scale_table, outer = torch.randint(256, [blocks]), torch.randn(256), torch.rand(-(-blocks // 16)) / 50
    scales = scale_table[scale_codes] * outer.repeat_interleave(16)[:blocks] + 0.1
    state = {"blocksize": 64, "shape": list(shape), "nested_blocksize": 16, "nested_offset": 0.1}
    return {
        "weight": (16 * codes[::2] + codes[1::2]).byte()[:, None],
        "weight.absmax": scale_codes.byte(),
        "weight.quant_map": table,
        "weight.nested_absmax": outer,
        "weight.nested_quant_map": scale_table,
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
    }, (table[codes].double() * scales.repeat_interleave(64)).view(shape)


def compressed(form, kind, bits, strategy, **more):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy} | more
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"all": {"weights": weights}}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
FORMATS = {
    "gptq": (GPTQ, partial(gptq, stored_zeros=less_one_in_each)),
    "gptq in activation order": (
        GPTQ | {"desc_act": True, "meta": {"quantizer": ["gptqmodel:2.0"]}},
        partial(gptq, shuffled=True, stored_zeros=less_one_in_the_word),
    ),
    "gptq v2 in 8 bits": (
        GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
        partial(gptq, bits=8, group=-1),
    ),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "w4a16": (
        compressed("pack-quantized", "int", 4, "group", group_size=32, symmetric=False, actorder="group"),
        partial(packed_integers, bits=4, group=32, symmetric=False, shuffled=True),
    ),
    "w8a16": (
        compressed("pack-quantized", "int", 8, "channel"),
        partial(packed_integers, bits=8, group=-1, symmetric=True),
    ),
    "fp8 by rows": (compressed("float-quantized", "float", 8, "channel"), partial(fp8, block=(1, 0))),
    "fp8 by tensors": (compressed("float-quantized", "float", 8, "tensor"), partial(fp8, block=(0, 0))),
    "nvfp4": (compressed("nvfp4-pack-quantized", "float", 4, "tensor_group", group_size=16), nvfp4),
    "fp8 in blocks": (
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        partial(fp8, block=(64, 64), name="weight_scale_inv"),
    ),
    "nf4": ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, nf4),
}


def write(folder, config, settings, tensors, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": settings}))
    files = {
        key: f"model-{n % shards}.safetensors" if shards > 1 else "model.safetensors" for n, key in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({key: x.contiguous() for key, x in tensors.items() if files[key] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def quantized(name, family="llama", sizes=DENSE):
    """A checkpoint's settings and tensors, and the float64 model that they mean. Experts are stored one by one."""
    (settings, quantize), model, tensors = FORMATS[name], causal_model(family, sizes), {}
    plain = {key: x.clone() for key, x in model.state_dict().items()}
    for key, weight in model.double().state_dict().items():
        layer, _, last = key.rpartition(".")
        matrices = {layer: weight} if key.endswith("_proj.weight") else {}
        if weight.dim() == 3:
            parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for number, expert in enumerate(weight):
                matrices |= {
                    f"{layer}.{number}.{part}": x for part, x in zip(parts, expert.chunk(len(parts)), strict=True)
                }
        for prefix, matrix in matrices.items():
            ORDERS.manual_seed(crc32(f"{prefix.rpartition('.')[0]} {matrix.shape[1]}".encode()))
            stored, values = quantize(matrix.shape)
            matrix.copy_(values)
            tensors |= {
                f"{prefix}.{suffix}": x for suffix, x in stored.items() if suffix != "bias" or weight.dim() == 2
            }
        tensors |= {} if matrices else {key: plain[key]}
    return model, settings, tensors


def random_blocks(gguf, shape, block_type):
    """Any bytes are a valid block, once its floats are made small."""
    values, size = gguf.GGML_QUANT_SIZES[block_type]
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // values, size), dtype=torch.uint8)
    floats = blocks[..., -2:] if block_type.name == "Q6_K" else blocks[..., : 2 if block_type.name[-1] == "0" else 4]
    floats.copy_((torch.randn(*floats.shape[:-1], floats.shape[-1] // 2) / (values * 40)).half().view(torch.uint8))
    return blocks.flatten(-2).numpy()


def write_gguf(file, model, block_types, shard_tensors=0, **metadata):
    """Gives the model the values that the file means. Its matrices take the block types in turn."""
    import gguf  # here, because a GPU machine may lack it

    config = model.config
    family = config.model_type.replace("_", "")
    writer = gguf.GGUFWriter(file, family, split_max_tensors=shard_tensors)
    sizes = {
        "block_count": config.num_hidden_layers, "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size, "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads, "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
    }  # fmt: skip
    for key, size in (sizes | metadata).items():
        writer.add_uint32(f"{family}.{key}", size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).float().numpy())
    architecture = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for number, (key, weight) in enumerate(model.named_parameters()):
        keys = [key.replace("gate_up", part) for part in ("gate", "up")] if "gate_up" in key else [key]
        for key, part in zip(
            keys, weight.chunk(len(keys), weight.dim() - 2) if len(keys) > 1 else [weight], strict=True
        ):
            name = names.get_name(key + ".weight" * (weight.dim() == 3), try_suffixes=(".weight", ".bias"))
            if weight.dim() == 1 or "gate_inp" in name:
                writer.add_tensor(name, part.float().numpy())
                continue
            block_type = gguf.GGMLQuantizationType[block_types[number % len(block_types)]]
            writer.add_tensor(name, blocks := random_blocks(gguf, part.shape, block_type), raw_dtype=block_type)
            values = torch.from_numpy(np.array(gguf.dequantize(blocks, block_type)))
            if family == "llama" and ("attn_q" in name or "attn_k" in name):
                heads = values.unflatten(0, (-1, config.head_dim))
                values = torch.cat([heads[:, 0::2], heads[:, 1::2]], 1).flatten(0, 1)
            part.copy_(values)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return file
