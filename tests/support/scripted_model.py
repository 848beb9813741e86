"""A real checkpoint whose replies a test can dictate.

Its one attention head looks DELAY tokens back, so it repeats the last DELAY tokens of its prompt.
Its tokens are single bytes, and each family's markers as special tokens.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from shoal_process import Server, write_config
from tokenizers import Tokenizer, decoders, models
from tokenizers.pre_tokenizers import ByteLevel

DELAY = 640
BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
MARKERS = [BOS, EOS, "<think>", "</think>", "｜DSML｜", "<｜tool▁sep｜>"]
for edge in ["begin", "end"]:
    MARKERS += [f"<｜tool▁calls▁{edge}｜>", f"<｜tool▁call▁{edge}｜>"]
    MARKERS += [f"<|tool_calls_section_{edge}|>", f"<|tool_call_{edge}|>"]
MARKERS += ["<|tool_call_argument_begin|>", "<|open|>", "<|close|>", "<|sep|>"]
for tag in ["arg_key", "arg_value", "minimax:tool_call"]:
    MARKERS += [f"<{tag}>", f"</{tag}>"]

# As in V3.1's, the variable `thinking` opens the reasoning. Nothing else follows the last message.
TEMPLATE = """\
{{- bos_token }}
{%- for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{%- for message in messages %}
    {{- '[' + message.role + ']' + message.get('tool_call_id', '') }}
    {%- for call in message.tool_calls %}({{ call.id }}){% endfor %}
    {{- message.content }}
{%- endfor %}
{{- '<think>' if thinking }}"""

TOKENIZER = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(ByteLevel.alphabet()))}, []))
TOKENIZER.pre_tokenizer = ByteLevel(add_prefix_space=False)
TOKENIZER.decoder = decoders.ByteLevel()
TOKENIZER.add_special_tokens(MARKERS)
VOCAB = TOKENIZER.get_vocab_size()
WIDTH, BITS, THETA = 32, 9, 10_000


def cue(reply, thinking=False):
    """The end of a prompt that makes the model write `reply` and stop."""
    room = DELAY - len(TOKENIZER.encode(reply)) - thinking
    assert room > 0
    return reply + EOS * room


def weights():
    # A token's embedding is its id's bits as signs, and then a constant for queries and keys.
    signs = (np.arange(VOCAB)[:, None] >> np.arange(BITS) & 1) * 2.0 - 1
    embedding, head = np.zeros((2, VOCAB, WIDTH))
    embedding[:, :BITS], embedding[:, BITS] = signs, 1
    head[:, -BITS:] = 8 * signs
    query, key, value, output = np.zeros((4, WIDTH, WIDTH))
    # RoPE turns a query to match the key that is DELAY - 1 places before it.
    angles = -(DELAY - 1) * THETA ** (-np.arange(0, WIDTH, 2) / WIDTH)
    query[:, BITS] = 100 * np.concatenate([np.cos(angles), np.sin(angles)])
    key[: WIDTH // 2, BITS] = 1
    value[:BITS, :BITS] = output[-BITS:, :BITS] = np.eye(BITS)
    ones, zeros = np.ones(WIDTH), np.zeros((WIDTH, WIDTH))
    layer = {"input_layernorm": ones, "post_attention_layernorm": ones}
    layer |= {f"mlp.{name}_proj": zeros for name in ["gate", "up", "down"]}
    layer |= {"self_attn.q_proj": query, "self_attn.k_proj": key}
    layer |= {"self_attn.v_proj": value, "self_attn.o_proj": output}
    tensors = {f"model.layers.0.{name}": tensor for name, tensor in layer.items()}
    tensors |= {"model.embed_tokens": embedding, "model.norm": ones, "lm_head": head}
    return {name + ".weight": tensor.astype(np.float32) for name, tensor in tensors.items()}


def write_tokenizer(folder, **settings):
    """Like DeepSeek's, it adds a BOS to plain prompts."""
    TOKENIZER.save(str(folder / "tokenizer.json"))
    settings |= {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}
    settings |= {"bos_token": BOS, "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def scripted_server(folder, *flags, template=TEMPLATE, positions=4096, **options):
    config = {"model_type": "llama", "vocab_size": VOCAB, "max_position_embeddings": positions}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 1, "rope_theta": THETA, "tie_word_embeddings": False}
    write_config(folder, config | {"eos_token_id": TOKENIZER.token_to_id(EOS)})
    write_tokenizer(folder, chat_template=template)
    save_file(weights(), folder / "model.safetensors")
    flags = ["--cpu-threads", 1, "--allow-special-tokens", *flags]  # Cues hold them.
    return Server(folder, *flags, **options)
