"""Kimi-K3 in FP32. Transformers lacks it, so this joins transformers' KDA, MLA and router with
plain PyTorch for the rest: attention residuals, latent experts, SiTU and MLA's gate. Those follow
SGLang's reading of the model, and have not been compared with the makers' code."""

from types import SimpleNamespace

import torch
import transformers
from hybrid_checkpoints import is_linear
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextLinearAttention
from transformers.models.kimi_linear import modeling_kimi_linear as kimi


def within(tensors, at):
    return {name.removeprefix(at): x for name, x in tensors.items() if name.startswith(at)}


def kda(config, own):
    """GLM's, which bounds its decay as K3 does. K3's gate has no low rank."""
    sizes = {key: config[key] for key in ["hidden_size", "rms_norm_eps", "linear_attn_config"]}
    layer = Glm5NextTextLinearAttention(transformers.Glm5NextTextConfig(**sizes), 0)
    layer.g_a_proj = torch.nn.Identity()
    layer.g_b_proj = torch.nn.Linear(layer.hidden_size, layer.qkv_dim, bias=False)
    own["g_b_proj.weight"] = own.pop("g_proj.weight")
    own["conv1d.weight"] = torch.cat([own.pop(f"{name}_conv1d.weight") for name in "qkv"])
    own["A_log"] = own["A_log"][: layer.num_heads]
    for name in ["f_a_proj.weight", "f_b_proj.weight", "A_log", "dt_bias"]:
        own["forget_gate." + name] = own.pop(name)
    layer.load_state_dict(own)
    return layer


class GatedMla(kimi.KimiLinearAttention):
    def __init__(self, config, own):
        super().__init__(config, 0)
        self.g_proj = torch.nn.Linear(self.hidden_size, self.o_proj.in_features, bias=False)
        self.load_state_dict(own)

    def forward(self, hidden):
        gate = self.g_proj(hidden).sigmoid()
        mask = torch.full([hidden.shape[1]] * 2, -torch.inf).triu(1)
        with self.o_proj.register_forward_pre_hook(lambda _, given: given[0] * gate):
            return super().forward(hidden, mask)[0]


class KimiK3(torch.nn.Module):
    device = "cpu"

    def __init__(self, weights):
        super().__init__()
        sizes = {key: x for key, x in weights.config.items() if key != "quantization_config"}
        self.config = transformers.KimiLinearConfig(**sizes, attn_implementation="eager")
        self.tensors = {name: x.float() for name, x in weights.items()}
        self.attention, self.routers = torch.nn.ModuleList(), torch.nn.ModuleDict()
        for layer in range(sizes["num_hidden_layers"]):
            own = within(self.tensors, f"model.layers.{layer}.self_attn.")
            linear = is_linear(sizes, layer)
            self.attention.append(kda(sizes, own) if linear else GatedMla(self.config, own))
            if router := within(self.tensors, f"model.layers.{layer}.block_sparse_moe.gate."):
                self.routers[str(layer)] = kimi.KimiLinearTopkRouter(self.config)
                self.routers[str(layer)].load_state_dict(router)

    def project(self, values, name):
        return values @ self.tensors[name + ".weight"].T

    def norm(self, values, name):
        gain = self.tensors[name + ".weight"]
        return torch.rms_norm(values, gain.shape, gain, self.config.rms_norm_eps)

    def ffn(self, values, at, parts=("gate_proj", "up_proj", "down_proj")):
        gate, up = (self.project(values, f"{at}.{name}") for name in parts[:2])
        a, b = self.config.activation_situ_beta, self.config.activation_situ_linear_beta
        joined = a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh()
        return self.project(joined, f"{at}.{parts[2]}")

    def experts(self, values, at, router):
        _, weights, chosen = router(values)
        latent = self.project(values, at + "routed_expert_down_proj")
        total = torch.zeros_like(latent)
        for expert in chosen.unique().tolist():
            share = (weights * (chosen == expert)).sum(-1, keepdim=True)
            total += share * self.ffn(latent, f"{at}experts.{expert}", ("w1", "w3", "w2"))
        routed = self.project(
            self.norm(total, at + "routed_expert_norm"), at + "routed_expert_up_proj"
        )
        return routed + self.ffn(values, at + "shared_experts")

    def mixture(self, candidates, name):
        rows = torch.stack(candidates)
        scores = self.project(self.norm(rows, name + "_res_norm"), name + "_res_proj")
        return (scores.softmax(0) * rows).sum(0)

    def forward(self, tokens, **_):
        """`hidden_states` has what each layer reads, and then what the head does."""
        total, aside, read = self.tensors["model.embed_tokens.weight"][tokens], [], []
        for layer, attention in enumerate(self.attention):
            at = f"model.layers.{layer}."
            read.append(self.mixture([*aside, total], at + "self_attention"))
            if layer % self.config.attn_res_block_size == 0:
                aside, total = [*aside, total], 0
            total = total + attention(self.norm(read[-1], at + "input_layernorm"))
            mixed = self.mixture([*aside, total], at + "mlp")
            normed = self.norm(mixed, at + "post_attention_layernorm")
            if str(layer) in self.routers:
                total = total + self.experts(
                    normed, at + "block_sparse_moe.", self.routers[str(layer)]
                )
            else:
                total = total + self.ffn(normed, at + "mlp")
        read.append(self.mixture([*aside, total], "model.output_attn"))
        logits = self.project(self.norm(read[-1], "model.norm"), "lm_head")
        return SimpleNamespace(logits=logits, hidden_states=read)
