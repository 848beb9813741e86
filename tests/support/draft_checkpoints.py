"""Small EAGLE3 and DSpark models, and what they draft in FP32.

Transformers has neither. Their layers here are its Llama, DeepSeek-V3 and Qwen3 layers, and the
wiring around those follows SGLang's reading of each method."""

import json

import torch
import transformers
from safetensors.torch import save_file
from small_checkpoints import Weights
from small_configs import GROUPED, V3, YARN

LLAMA = GROUPED | {"model_type": "llama", "num_hidden_layers": 1, "rope_theta": 500}
READS = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]}}
DRAFTS = {
    "eagle3": LLAMA | READS | {"draft_vocab_size": 200},
    "eagle3_normed": LLAMA
    | READS
    | {"draft_vocab_size": 509, "fc_norm": True, "norm_output": True},
    "eagle3_mla": V3 | READS | {"num_hidden_layers": 1, "norm_before_fc": True},
    "dspark": GROUPED
    | {
        "model_type": "qwen3",
        "num_hidden_layers": 2,
        "rope_scaling": YARN,
        "block_size": 3,
        "markov_rank": 32,
        "dflash_config": {"mask_token_id": 508, "target_layer_ids": [0, 2]},
    },
}


def method_of(config):
    return "DSPARK" if "markov_rank" in config else "EAGLE3"


def listed_layers(config):
    if method_of(config) == "DSPARK":
        return config["dflash_config"]["target_layer_ids"]
    return config["eagle_config"]["eagle_aux_hidden_state_layer_ids"]


def draft_weights(config):
    w = Weights(config, fill=False)
    hidden, vocab, features = w.hidden, config["vocab_size"], len(listed_layers(config))
    is_eagle = method_of(config) == "EAGLE3"
    for layer in range(config["num_hidden_layers"]):
        at = "midlayer." if is_eagle else f"layers.{layer}."
        for name in ["input_layernorm", "post_attention_layernorm"] + ["hidden_norm"] * is_eagle:
            w.gain(at + name, hidden)
        (w.latent if "kv_lora_rank" in config else w.grouped)(at + "self_attn.")
        w.ffn(at + "mlp", config["intermediate_size"])
    w.matrix("fc", hidden, features * hidden)
    w.gain("norm", hidden)
    if not is_eagle:
        w.gain("hidden_norm", hidden)
        w.matrix("markov_head.markov_w1", vocab, config["markov_rank"], 4)
        w.matrix("markov_head.markov_w2", vocab, config["markov_rank"])
        return w
    for name in ["q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"]:
        if (module := "midlayer.self_attn." + name) + ".weight" in w:
            w.matrix(module, len(w[module + ".weight"]), 2 * hidden, 1.2)
    for feature in range(features if config.get("fc_norm") else 0):
        w.gain(f"fc_norm.{feature}", hidden)
    if config.get("norm_before_fc"):
        w.gain("input_norm", features * hidden)
    if rows := config.get("draft_vocab_size"):
        w.matrix("lm_head", rows, hidden, 1.5)
        # The first ten tokens, and a random few of the others.
        others = 10 + torch.randperm(vocab - 10, generator=w.generator)[: rows - 10].sort().values
        w["d2t"] = torch.cat([torch.arange(10), others]) - torch.arange(rows)
    return w


def write_draft(folder, config):
    weights = draft_weights(config)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(dict(weights), folder / "model.safetensors")
    return weights


class Context(list):
    """A cache that puts the keys and values of its first call before those of each later one."""

    def update(self, keys, values, *_, **__):
        if not self:
            self += [keys, values]
            return keys, values
        return torch.cat([self[0], keys], 2), torch.cat([self[1], values], 2)


class DraftOracle:
    def __init__(self, weights, served_weights, served):
        self.config, self.served = weights.config, served
        self.tensors = {name: x.float() for name, x in weights.items()}
        self.embedding = served_weights["model.embed_tokens.weight"].float()
        self.head = served_weights["lm_head.weight"].float()
        sizes = transformers.AutoConfig.for_model(**self.config, attn_implementation="eager")
        self.model = transformers.AutoModel.from_config(sizes, dtype=torch.float32).eval()
        for name, parameter in self.model.named_parameters():
            is_midlayer = method_of(self.config) == "EAGLE3" and name.startswith("layers.0.")
            stored = name.replace("layers.0.", "midlayer.") if is_midlayer else name
            parameter.data = self.embedding if "embed" in name else self.tensors[stored]
        # DeepSeek's layers are listed by their inputs, and others by their outputs.
        by_input = method_of(self.config) == "EAGLE3" and served.config.model_type == "deepseek_v3"
        self.read = [layer + (not by_input) for layer in listed_layers(self.config)]

    def norm(self, values, name):
        gain = self.tensors[name + ".weight"]
        return torch.rms_norm(values, gain.shape, gain, self.config["rms_norm_eps"])

    def features(self, tokens):
        """A residual of several streams is read as their mean."""
        states = self.served(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return [states[i].mean(2) if states[i].dim() == 4 else states[i] for i in self.read]

    def attend(self, layer, normed, first=0, mask=None, cache=None):
        angles = self.model.rotary_emb(normed, first + torch.arange(normed.shape[1])[None])
        return layer.self_attn(normed, angles, mask, past_key_values=cache)[0]

    def chained(self, text, drafts):
        layer, features = self.model.layers[0], self.features(text[:-1])
        if self.config.get("fc_norm"):
            features = [self.norm(x, f"fc_norm.{i}") for i, x in enumerate(features)]
        joined = torch.cat(features, -1)
        if self.config.get("norm_before_fc"):
            joined = self.norm(joined, "input_norm")
        states = joined @ self.tensors["fc.weight"].T
        for count in range(len(drafts)):
            embedded = layer.input_layernorm(self.embedding[text[1:] + drafts[:count]])[None]
            both = torch.cat([embedded, self.norm(states, "midlayer.hidden_norm")], -1)
            causal = torch.full([both.shape[1]] * 2, -torch.inf).triu(1)
            total = (states + self.attend(layer, both, mask=causal))[:, -1:]
            total = total + layer.mlp(layer.post_attention_layernorm(total))
            final = self.model.norm(total)
            logits = final[0, 0] @ self.tensors.get("lm_head.weight", self.head).T
            tokens = torch.arange(len(logits)) + self.tensors.get("d2t", torch.zeros(1)).long()
            yield torch.full([len(self.head)], -1e9).scatter(0, tokens, logits)
            states = torch.cat([states, final if self.config.get("norm_output") else total], 1)

    def block(self, text, drafts):
        joined = torch.cat(self.features(text[:-1]), -1)
        context = self.norm(joined @ self.tensors["fc.weight"].T, "hidden_norm")
        masks = [self.config["dflash_config"]["mask_token_id"]] * (len(drafts) - 1)
        total = self.embedding[text[-1:] + masks][None]
        for layer in self.model.layers:
            cache = Context()
            self.attend(layer, context, cache=cache)
            total = total + self.attend(
                layer, layer.input_layernorm(total), len(text) - 1, cache=cache
            )
            total = total + layer.mlp(layer.post_attention_layernorm(total))
        previous = self.tensors["markov_head.markov_w1.weight"][text[-1:] + drafts[:-1]]
        bias = previous @ self.tensors["markov_head.markov_w2.weight"].T
        return self.model.norm(total)[0] @ self.head.T + bias

    def logits(self, _, text, drafts):
        """Each draft's, given those before it."""
        return (self.block if method_of(self.config) == "DSPARK" else self.chained)(text, drafts)
