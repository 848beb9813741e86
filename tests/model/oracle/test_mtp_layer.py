"""The MTP layer's logits against transformers', since checking drafts hides a wrong drafter."""

import copy
import functools
import json
import random
import subprocess
from types import SimpleNamespace

import pytest
import torch
from gpus import skip_without_a_gpu
from instruction_sets import EVERY_CPU
from shoal_process import BUILD
from small_checkpoints import load_oracle, with_mtp, write_checkpoint
from transformers.modeling_layers import MtpModel

DRAW = random.Random(0)
FIRST = [DRAW.randrange(509) for _ in range(260)]  # Two chunks, and twice index_topk.
PROMPTS = [FIRST, [*FIRST[:200], 7, 8, 9]]  # The second leaves the first where a page ends.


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


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        weights = write_checkpoint(folder / "published", with_mtp(family))
        model = load_oracle(folder / "oracle", weights)
        if family.startswith("v4"):
            mtp = StreamsMtp(folder / "mtp", weights)
            return SimpleNamespace(folder=folder / "published", model=model, mtp=mtp)
        model.config.num_mtp_layers = 1
        model.config.mtp_mlp_layer_types = ["sparse"]
        model.config.mtp_layer_types = ["full_attention"]  # Names its mask, which is causal.
        return SimpleNamespace(
            folder=folder / "published", model=model, mtp=MtpModel.from_pretrained(model).eval()
        )

    return make


@pytest.fixture(scope="module")
def drafted(checkpoint):
    """Each step that made three drafts."""

    @functools.cache
    def probe(family, device):
        if device == "cuda":
            skip_without_a_gpu()
        command = [BUILD / "test-bin" / "draft_probe", checkpoint(family).folder, device]
        prompts = "".join(" ".join(map(str, prompt)) + "\n" for prompt in PROMPTS)
        run = subprocess.run(command, input=prompts, capture_output=True, text=True, timeout=600)
        assert run.returncode == 0, run.stderr
        steps = map(json.loads, run.stdout.splitlines())
        return [step for step in steps if len(step["drafts"]) == 3]

    return probe


@torch.no_grad()
def oracle_logits(model, mtp, text, drafts):
    """Each further draft reads the layer's own hidden state, with the draft before it."""
    if isinstance(mtp, StreamsMtp):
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


@pytest.mark.parametrize("device", ["reference", *EVERY_CPU, "cuda"])
@pytest.mark.parametrize("family", ["v3", "v3_fp8", "v32", "v4_fp8"])
def test_three_drafts_logits_agree_with_transformers(checkpoint, drafted, family, device):
    steps = drafted(family, device)
    error = errors(checkpoint(family).model, checkpoint(family).mtp, steps)
    print(family, device, error.max(), error.median(0).values)
    if device == "reference":
        assert error.max() < 0.001
        assert {step["new"] for step in steps} == {1, 2, 3, 4}
    else:  # The bounds of the models' own comparison.
        rounds_activations = device == "cuda" and family.endswith("fp8")
        assert error.median(0).values.max() < (0.15 if rounds_activations else 0.05)
    assert steps[-1]["cached"] >= (128 if family == "v4_fp8" else 192)
    for step in steps:
        assert torch.tensor(step["logits"]).argmax(-1).tolist() == step["drafts"]


def swap_halves(layer):
    layer.eh_proj.weight.data = layer.eh_proj.weight.data.roll(layer.eh_proj.out_features, 1)


def swap_norms(layer):
    layer.enorm, layer.hnorm = layer.hnorm, layer.enorm


@pytest.mark.parametrize("mistake", [swap_halves, swap_norms])
def test_a_mistake_in_the_layers_input_fails_the_comparison(checkpoint, drafted, mistake):
    mtp = copy.deepcopy(checkpoint("v3").mtp)
    mistake(mtp.layers[0])
    assert errors(checkpoint("v3").model, mtp, drafted("v3", "reference")[:2]).min() > 0.15
