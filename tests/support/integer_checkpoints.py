"""Integer weights as compressed-tensors writes them."""

import re

import torch

GROUPS_OF_32 = {"num_bits": 4, "strategy": "group", "group_size": 32}
ONLY_EXPERTS = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj.*"]


def compression(weights, ignore=()):
    group = {"targets": ["Linear"], "weights": {"type": "int", "symmetric": True} | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if weights["num_bits"] == 4 else "int-quantized",
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
    }


MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
MXFP4_EXPERTS = compression(MXFP4, ONLY_EXPERTS) | {"format": "mxfp4-pack-quantized"}


def matrices(weights):
    return [name for name in weights if re.search(r"(_proj\w*|lm_head)\.weight", name)]


def compress_weights(weights, description):
    """Gives the tensors to store, and leaves in `weights` the values that they stand for."""
    # These take a second to import, and most tests do not need them.
    from compressed_tensors.compressors import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
    from compressed_tensors.quantization.utils import calculate_qparams
    from compressed_tensors.utils.match import match_name

    args = QuantizationArgs(**description["config_groups"]["group_0"]["weights"])
    stored = dict(weights)
    for name in matrices(weights):
        if any(match_name(name.removesuffix(".weight"), entry) for entry in description["ignore"]):
            continue
        groups = stored.pop(name).unflatten(1, (-1, args.group_size or weights[name].shape[1]))
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args)
        codes = quantize(weights[name], scale, zero, args, dtype=torch.int8)
        weights[name] = dequantize(codes, scale.float(), args=args)
        stored[name + "_scale"] = scale
        if args.num_bits == 4:
            stored[name + "_packed"] = pack_to_int32(codes, 4)
        else:
            stored[name] = codes
    return stored
