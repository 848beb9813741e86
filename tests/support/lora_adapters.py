"""LoRA adapters as PEFT saves them, and the routes that load them."""

import copy
import json
import re

import peft
import torch
from safetensors.torch import save_file

LOAD = "/load_lora_adapter"
UNLOAD = "/unload_lora_adapter"
ROOM = "--enable-lora --max-lora-rank 4 --lora-target-modules all"


def with_peft(model, folder, seed=0, **options):
    """Saves a random adapter of a transformers model, and gives PEFT's model with it."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear"} | options
    config = peft.LoraConfig(init_lora_weights=False, **options)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    adapted.save_pretrained(folder)
    return adapted


def projections(weights):
    """The modules of a checkpoint's layers that multiply by a matrix."""
    layers = weights.config["num_hidden_layers"]
    for name, values in weights.items():
        found = re.fullmatch(r"((?:.*\.)?layers\.(\d+)\..*)\.weight", name)
        is_other = re.search(r"conv|embed|_res_|^mtp", name)
        if found and int(found[2]) < layers and values.dim() == 2 and not is_other:
            yield found[1]


def write_adapter(weights, folder, seed=0, rank=4, only=".", **config):
    """An adapter with the checkpoint's own names, and a pair of factors for each expert. Gives
    the weights with it merged in."""
    generator = torch.Generator().manual_seed(seed)
    merged, tensors = copy.copy(weights), {}
    for module in filter(re.compile(only).search, projections(weights)):
        rows, columns = weights[module + ".weight"].shape
        a = torch.randn(rank, columns, generator=generator) / columns**0.5
        b = torch.randn(rows, rank, generator=generator) / rank**0.5 / 8
        merged[module + ".weight"] = weights[module + ".weight"].float() + 2 * b @ a
        tensors[f"base_model.model.{module}.lora_A.weight"] = a
        tensors[f"base_model.model.{module}.lora_B.weight"] = b
    save_adapter(folder, tensors, **{"r": rank, "lora_alpha": 2 * rank} | config)
    return merged


def save_adapter(folder, tensors, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    save_file(tensors, folder / "adapter_model.safetensors")


def load(server, name, folder, status=200, **options):
    reply = server.call(LOAD, {"lora_name": name, "lora_path": str(folder)}, status, **options)
    assert reply["success"] == (status == 200)
    return reply


def unload(server, name, status=200):
    reply = server.call(UNLOAD, {"lora_name": name}, status)
    assert reply["success"] == (status == 200)
    return reply
