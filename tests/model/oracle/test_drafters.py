"""Each drafter's logits against an oracle's, since checking drafts hides a wrong drafter."""

import copy
import functools
import itertools
import json
import random
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
from breadth import TEST_ALL
from draft_checkpoints import DRAFTS, DraftOracle, method_of, write_draft
from gpus import skip_without_a_gpu
from instruction_sets import EVERY_CPU
from shoal_process import BUILD
from small_checkpoints import load_oracle, write_checkpoint
from small_configs import BUNDLED_DSPARK, FAMILIES, V4, with_mtp
from transformers.modeling_layers import MtpModel

DRAW = random.Random(0)
FIRST = [DRAW.randrange(509) for _ in range(260)]  # Two chunks, and twice index_topk.
PROMPTS = [FIRST, [*FIRST[:200], 7, 8, 9]]  # The second leaves the first where a page ends.

BUNDLING_V4 = V4 | BUNDLED_DSPARK | {"compress_ratios": [0, 0, 0], "num_hash_layers": 0}


class StreamsMtp:
    """Transformers skips V4's MTP layer. So this is a model of its own, with that one layer, and
    only the making of its input follows SGLang's formula: e_proj(enorm) + h_proj(hnorm(stream))."""

    def __init__(self, folder, weights):
        own = {key[6:]: x.float() for key, x in weights.items() if key.startswith("mtp.0.")}
        self.parts = {
            key: own.pop(key + ".weight") for key in ["enorm", "hnorm", "e_proj", "h_proj"]
        }
        alone = copy.copy(weights)
        alone.clear()
        alone.update({key: weights[key] for key in ["embed.weight", "head.weight"]})
        for key, value in own.items():
            alone[key if key.startswith(("hc_head", "norm")) else "layers.0." + key] = value
        one_layer = {"num_hidden_layers": 1, "num_hash_layers": 0, "compress_ratios": [0]}
        alone.config = weights.config | one_layer
        self.model = load_oracle(folder, alone)

    def project(self, values, name):
        gain, epsilon = self.parts[name + "norm"], self.model.config.rms_norm_eps
        return torch.rms_norm(values, gain.shape, gain, epsilon) @ self.parts[name + "_proj"].T

    @staticmethod
    def run(model, tokens):
        """The last position's logits, and every position's final streams."""
        streams = []
        with model.model.hc_head.register_forward_pre_hook(lambda _, given: streams.extend(given)):
            return model(torch.tensor([tokens])).logits[0, -1], streams[0]

    def logits(self, model, text, drafts):
        _, streams = self.run(model, text[:-1])
        for count in range(len(drafts)):

            def join(_, embedded, before=streams):
                return self.project(embedded[0], "e") + self.project(before, "h")

            with self.model.model.layers[0].register_forward_pre_hook(join):
                logits, own = self.run(self.model, text[1:] + drafts[:count])
            yield logits
            streams = torch.cat([streams, own[:, -1:]], 1)


class PlainMtp:
    """Transformers skips the MTP layers of Qwen3.5 and GLM-5.3-Flash too. This has its attention
    and its experts from a model of that one layer, wired as in DeepSeek-V3."""

    def __init__(self, folder, weights):
        config = weights.config
        self.is_qwen = config["model_type"].startswith("qwen")
        at = "mtp.layers.0." if self.is_qwen else f"model.layers.{config['num_hidden_layers']}."
        names = ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
        qwens = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
        parts = ["mtp." + name for name in qwens] if self.is_qwen else [at + name for name in names]
        tensors = {name: x.float() for name, x in weights.items()}
        self.enorm, self.hnorm, self.join, norm = (tensors.pop(name + ".weight") for name in parts)
        alone = copy.copy(weights)
        alone.clear()
        alone.update({k: x for k, x in tensors.items() if re.search(r"embed|lm_head|\.0\.hc_", k)})
        alone.update({k.replace(at, "model.layers.0."): x for k, x in tensors.items() if at in k})
        alone["model.norm.weight"] = norm
        alone.config = config | {"num_hidden_layers": 1, "layer_types": config["layer_types"][1:2]}
        alone.config |= {} if self.is_qwen else {"mlp_layer_types": ["sparse"]}
        self.model = load_oracle(folder, alone)

    def norm(self, values, gain):
        return torch.rms_norm(values, gain.shape, gain + self.is_qwen, 1e-5)

    def run(self, joined):
        decoder = self.model.get_decoder()
        if self.is_qwen:
            return decoder(inputs_embeds=joined).last_hidden_state
        layer, everything = decoder.layers[0], torch.ones(joined.shape[:2], dtype=torch.bool)
        joined = joined + layer.self_attn(layer.input_layernorm(joined), everything)[0]
        return decoder.norm(joined + layer.mlp(layer.post_attention_layernorm(joined)))

    def logits(self, model, text, drafts):
        hidden = model.get_decoder()(torch.tensor([text[:-1]])).last_hidden_state
        for count in range(len(drafts)):
            embedded = model.get_input_embeddings()(torch.tensor([text[1:] + drafts[:count]]))
            both = [self.norm(embedded, self.enorm), self.norm(hidden, self.hnorm)]
            own = self.run(torch.cat(both, -1) @ self.join.T)[:, -1:]
            yield model.lm_head(own)[0, 0]
            hidden = torch.cat([hidden, own], 1)


def config_of(family):
    """A steady model has BF16 weights, and for DSpark it uses every key and every expert."""
    if not family.endswith("_steady"):
        return FAMILIES[family]
    config = FAMILIES[family.replace("steady", "mxfp4" if "kimi" in family else "fp8")]
    if family == "v41_steady":
        config = config | {
            "index_topk": 512,
            "candidate_topk_blocks": 65,
            "num_experts_per_tok": 16,
        }
    if family == "kimi_k3_steady":
        config = config | {"num_experts_per_token": config["num_experts"]}
    return {key: x for key, x in config.items() if key != "quantization_config"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """For a family and its MTP layer, or for "family+draft model"."""

    @functools.cache
    def make(name):
        family, _, draft = name.partition("+")
        folder = tmp_path_factory.mktemp(family)
        if family == "v4_fp8_dspark":
            config = BUNDLING_V4
        else:
            config = config_of(family) if draft else with_mtp(config_of(family))
        weights = write_checkpoint(folder / "published", config)
        model = load_oracle(folder / "oracle", weights)
        found = functools.partial(
            SimpleNamespace, folder=folder / "published", model=model, more=[]
        )
        if draft:
            oracle = DraftOracle(write_draft(folder / "draft", DRAFTS[draft]), weights, model)
            return found(mtp=oracle, more=[method_of(DRAFTS[draft]), folder / "draft"])
        if "dspark_block_size" in weights.config:
            return found(mtp=model, more=["DSPARK", folder / "published"])
        if family.startswith("v4"):
            return found(mtp=StreamsMtp(folder / "mtp", weights))
        if "layer_types" in weights.config:
            return found(mtp=PlainMtp(folder / "mtp", weights))
        model.config.num_mtp_layers = 1
        model.config.mtp_mlp_layer_types = ["sparse"]
        model.config.mtp_layer_types = ["full_attention"]  # Names its mask, which is causal.
        return found(mtp=MtpModel.from_pretrained(model).eval())

    return make


@pytest.fixture(scope="module")
def drafted(checkpoint):
    """Each step that made three drafts."""

    @functools.cache
    def probe(family, device):
        if device == "cuda":
            skip_without_a_gpu()
        command = [BUILD / "test-bin" / "draft_probe", checkpoint(family).folder, device]
        command += checkpoint(family).more
        prompts = "".join(" ".join(map(str, prompt)) + "\n" for prompt in PROMPTS)
        run = subprocess.run(command, input=prompts, capture_output=True, text=True, timeout=600)
        assert run.returncode == 0, run.stderr
        steps = map(json.loads, run.stdout.splitlines())
        return [step for step in steps if len(step["drafts"]) == 3]

    return probe


@torch.no_grad()
def oracle_logits(model, mtp, text, drafts):
    """Each further draft reads the layer's own hidden state, with the draft before it."""
    if not isinstance(mtp, MtpModel):
        yield from mtp.logits(model, text, drafts)
        return
    hidden = model.model(torch.tensor([text[:-1]])).last_hidden_state
    outputs = []
    with mtp.layers[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
        for count in range(len(drafts)):
            tokens = torch.tensor([text[1:] + drafts[:count]])
            positions = torch.arange(1, tokens.shape[1] + 1)[None]
            yield mtp(tokens, hidden, torch.ones_like(tokens), positions, None)[1][0, 0]
            hidden = torch.cat([hidden, outputs[-1][:, -1:]], 1)


def errors(model, mtp, steps):
    """[steps, drafts]: the largest error among a draft's logits."""
    expected = [torch.stack([*oracle_logits(model, mtp, s["text"], s["drafts"])]) for s in steps]
    return (torch.tensor([step["logits"] for step in steps]) - torch.stack(expected)).abs().amax(-1)


DRAFTERS = [
    "v3_fp8",
    "v32",
    "v4_fp8",
    "qwen3_5_moe_fp8",
    "glm5_next_fp8",
    "qwen3_5_moe_fp8+eagle3",
    "glm5_next_fp8+eagle3_normed",
    "v3+eagle3_mla",
    "v41_fp8",
    "v4_fp8_dspark",
    "kimi_k3_mxfp4+dspark",
]
DEVICES = ["reference", *(EVERY_CPU if TEST_ALL else []), "cuda"]
# These drafters pass on all of their model's rounding, which would hide an error of their own.
STEADIED = {
    "qwen3_5_moe_fp8+eagle3": "qwen3_5_moe_steady+eagle3",
    "glm5_next_fp8+eagle3_normed": "glm5_next_steady+eagle3_normed",
    "v41_fp8": "v41_steady",
    "kimi_k3_mxfp4+dspark": "kimi_k3_steady+dspark",
}
CASES = [
    (name if device == "reference" else STEADIED.get(name, name), device)
    for name, device in itertools.product(DRAFTERS, DEVICES)
]
if not TEST_ALL:  # The wiring is the same on every back end, and their ops are tested apart.
    CASES += [(name, EVERY_CPU[0]) for name in ["v3_fp8", "kimi_k3_steady+dspark"]]


def sample_of(steps):
    """The first after each number of kept drafts, in each prompt. The oracles are slow."""
    return steps if TEST_ALL else [*{(s["cached"], s["new"]): s for s in steps[::-1]}.values()]


@pytest.mark.parametrize(("family", "device"), CASES)
def test_three_drafts_logits_agree_with_the_oracle(checkpoint, drafted, family, device):
    steps, is_biased = drafted(family, device), bool(checkpoint(family).more)
    error = errors(checkpoint(family).model, checkpoint(family).mtp, sample_of(steps))
    print(family, device, error.max(), error.median(0).values)
    if device == "reference":
        assert error.max() < 0.001
        kept = {step["new"] - 1 for step in steps}
        assert len(kept) > 1 if is_biased else kept == {0, 1, 2, 3}
    else:  # The bounds of the models' own comparison.
        rounds_activations = device == "cuda" and "fp8" in family
        assert error.median(0).values.max() < (0.15 if rounds_activations else 0.05)
    assert steps[-1]["cached"] >= (128 if family.startswith("v4") else 192)
    for step in steps:
        logits = torch.tensor(step["logits"])
        logits[:, 5:7] += 50 * is_biased
        assert logits.argmax(-1).tolist() == step["drafts"]


def read_other_layers(oracle):
    oracle.read = oracle.read[::-1]


def drop_markov_head(oracle):
    oracle.tensors["markov_head.markov_w2.weight"].zero_()


def pass_on_the_normed_state(oracle):
    oracle.config = oracle.config | {"norm_output": True}


@pytest.mark.parametrize(
    ("family", "mistake"),
    [
        ("qwen3_5_moe_fp8+eagle3", read_other_layers),
        ("qwen3_5_moe_fp8+eagle3", pass_on_the_normed_state),
        ("kimi_k3_mxfp4+dspark", read_other_layers),
        ("kimi_k3_mxfp4+dspark", drop_markov_head),
    ],
)
def test_a_mistake_in_a_draft_model_fails_the_comparison(checkpoint, drafted, family, mistake):
    oracle = copy.deepcopy(checkpoint(family).mtp)
    mistake(oracle)
    assert errors(None, oracle, drafted(family, "reference")[:1]).max() > 0.05


def swap_halves(layer):
    layer.eh_proj.weight.data = layer.eh_proj.weight.data.roll(layer.eh_proj.out_features, 1)


def swap_norms(layer):
    layer.enorm, layer.hnorm = layer.hnorm, layer.enorm


@pytest.mark.parametrize("mistake", [swap_halves, swap_norms])
def test_a_mistake_in_the_layers_input_fails_the_comparison(checkpoint, drafted, mistake):
    mtp = copy.deepcopy(checkpoint("v3_fp8").mtp)
    mistake(mtp.layers[0])
    assert errors(checkpoint("v3_fp8").model, mtp, drafted("v3_fp8", "reference")[:2]).min() > 0.15
