"""Two checkpoints of one model, and the routes that change a server from one to the other."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

OPEN = "--allow-weight-updates"
UPDATE = "/update_weights_from_disk"


def retrained(folder, into, change=None):
    """A copy in which every float tensor differs, or has what `change` makes of it."""
    shutil.copytree(folder, into)
    for file in into.glob("*.safetensors"):
        tensors = {name: (change or shifted)(name, x) for name, x in load_file(file).items()}
        save_file({name: x.contiguous() for name, x in tensors.items()}, file, {"format": "pt"})
    return into


def shifted(name, tensor):
    """Rolling keeps any format's codes and scales valid. Tables of ids stay as they are."""
    if tensor.dtype in [torch.int32, torch.int64] and "packed" not in name:
        return tensor
    as_bytes = tensor.reshape(-1).view(torch.uint8)
    return as_bytes.roll(3 * tensor.element_size()).view(tensor.dtype).reshape(tensor.shape)


def with_nan(folder, into, tensor):
    def change(name, values):
        return torch.full_like(values, torch.nan) if name == tensor else shifted(name, values)

    assert tensor in json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return retrained(folder, into, change)


def update(server, folder, status=200, headers=None, **fields):
    reply = server.call(UPDATE, {"model_path": str(folder)} | fields, status, headers=headers)
    assert reply["success"] == (status == 200)
    return reply


def pause(server, mode):
    reply = server.call("/pause_generation", {"mode": mode})
    assert reply.items() >= {"message": "Generation paused successfully.", "status": "ok"}.items()


def go_on(server):
    assert server.call("/continue_generation", {})["status"] == "ok"


def release(server, *tags, status=200):
    return server.call("/release_memory_occupation", {"tags": tags or None}, status)


def resume(server, *tags):
    return server.call("/resume_memory_occupation", {"tags": tags or None})
