"""FP4 and FP8 weights from compressed-tensors, in its own layout and in those of other tools.

Each writer gives a matrix's tensors by the last part of their names, and what they stand for."""

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

PACKED = {"MXFP4A16": "mxfp4-pack-quantized", "NVFP4A16": "nvfp4-pack-quantized"}


def description(preset, ignore=()):
    """The quantization_config for one of the library's presets."""
    group = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    return {
        "quant_method": "compressed-tensors",
        "format": PACKED.get(preset, "float-quantized"),
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
    }


def compressed(preset, weight):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    args, (rows, columns) = scheme.weights, weight.shape
    shapes = {"tensor": (rows, columns), "channel": (1, columns), "block": args.block_structure}
    shape = shapes.get(args.strategy, (1, args.group_size))
    largest = torch.max_pool2d(weight.abs()[None], shape, ceil_mode=True)[0]
    state = {"weight": weight}
    if preset == "NVFP4A16":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    factor = state.get("weight_global_scale")
    scale, _ = calculate_qparams(-largest, largest, args, factor)
    state["weight_scale"] = scale.flatten() if args.strategy == "tensor" else scale
    compressor = BaseCompressor.get_value_from_registry(PACKED.get(preset, "float-quantized"))
    state = compressor.compress(state, scheme)

    # Its own decompress() would round the values to BF16.
    codes, scale = state.get("weight"), state["weight_scale"]
    if codes is None:
        codes = unpack_fp4_from_uint8(state["weight_packed"], rows, columns, torch.float32)
    if scale.dtype == torch.uint8:
        scale = decompress_mx_scale(scale)
    return state, dequantize(codes, scale.float(), args=args, global_scale=factor).contiguous()


def modelopt_nvfp4(weight):
    state, values = compressed("NVFP4A16", weight)
    return {
        "weight": state["weight_packed"],
        "weight_scale": state["weight_scale"],
        "weight_scale_2": 1 / state["weight_global_scale"][0],
        "input_scale": torch.tensor(0.01),
    }, values


def modelopt_fp8(weight):
    state, values = compressed("FP8", weight)
    return state | {"weight_scale": state["weight_scale"][0].float()}, values


def block_fp8(weight):
    state, values = compressed("FP8_BLOCK", weight)
    return {"weight": state["weight"], "weight_scale_inv": state["weight_scale"].float()}, values


def trtllm_int4(weight):
    """Two's complement, with the even column in a byte's low half, and a scale for each 128."""
    groups = weight.float().unflatten(1, (-1, 128))
    scale = groups.abs().amax(-1, keepdim=True) / 7.75  # So that -8 occurs.
    codes = (groups / scale).round().clamp(-8, 7)
    even, odd = codes.flatten(1).to(torch.int8).unflatten(1, (-1, 2)).unbind(-1)
    stored = {"weight": even & 15 | odd << 4, "weight_scale_inv": scale[..., 0]}
    return stored, (codes * scale).flatten(1)


def deepseek_mxfp4(weight):
    state, values = compressed("MXFP4A16", weight)
    codes = state["weight_packed"].view(torch.int8)
    return {"weight": codes, "scale": state["weight_scale"].view(torch.float8_e8m0fnu)}, values


def rounded_blocks(weight, scale_of, size=128):
    """FP8 codes, the scale that `scale_of` gives for each block's largest value, and the values."""
    rows, columns = weight.shape
    scale = scale_of(torch.max_pool2d(weight.float().abs()[None], size, ceil_mode=True)[0])
    each = scale.repeat_interleave(size, 0).repeat_interleave(size, 1)[:rows, :columns]
    codes = (weight.float() / each).to(torch.float8_e4m3fn)
    return codes, scale, codes.float() * each


def deepseek_fp8(weight, size=128):
    codes, scale, values = rounded_blocks(
        weight, lambda most: (most / 448).log2().ceil().exp2(), size
    )
    return {"weight": codes, "scale": scale.to(torch.float8_e8m0fnu)}, values
