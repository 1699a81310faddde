"""Outputs of the original OpenVLA-OFT code, at the tolerances that float32 allows."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from helpers import SHARED, devices, golden, published_checkpoint
from vla_rl import load_policy
from vla_rl.models.openvla_oft.configuration import PUBLISHED_KEYS, OpenVLAOFTConfig
from vla_rl.models.openvla_oft.modeling import OpenVLAOFT
from vla_rl.models.openvla_oft.policy import Record
from vla_rl.models.openvla_oft.schemas import Architecture
from vla_rl.platforms import ALOHA, LIBERO, Observation
from vla_rl.sampling import Sampling
from vla_rl.utils import images

ATTENTIONS = ["bidirectional", "causal"]


@pytest.fixture(autouse=True)
def full_precision_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def load(folder, expected, platform, attention, device, **settings):
    """The policy of a golden file, with its observations."""
    frames = golden("images.npz")["images"][expected["image_index"]]
    key = str(expected["unnorm_key"])
    policy = load_policy(folder, platform, key, frames.shape[1], attention=attention, device=device, **settings)
    proprio = expected.get("proprio", [None, None])
    return policy, list(map(Observation, frames, proprio, map(str, expected["instructions"])))


def close(actual, expected, tolerance):
    assert_allclose(torch.as_tensor(actual).detach().cpu(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("device", devices())
@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("name", ["libero_discrete", "aloha_discrete_1img", "aloha_discrete_3img"])
def test_token_head(tmp_path, name, attention, device):
    expected, platform = golden(f"{name}.npz"), name.split("_")[0]
    folder = published_checkpoint(tmp_path, f"{platform}_discrete")
    policy, observations = load(folder, expected, platform, attention, device)
    inputs = policy.processor(observations, policy.device)

    assert_array_equal(inputs["attention_mask"].cpu(), expected["attention_mask"])
    assert_array_equal(inputs["input_ids"].cpu(), expected["input_ids"] * expected["attention_mask"])
    close(inputs["pixel_values"][..., ::16, ::16], expected["pixel_values_sub"], 1e-6)
    if "proprio" in expected:
        close(inputs["proprio"], expected["proprio_normalized"], 1e-6)
    features = policy.module.vision_backbone(inputs["pixel_values"])
    close(features[:, ::16], expected["vision_features_sub"], 1e-4)
    close(policy.module.projector(features)[:, ::16], expected["projected_sub"], 1e-4)
    logits = expected[f"logits_{attention}"]
    close(policy.module(**inputs).logits, logits, 2e-3)

    best = np.sort(logits, axis=-1)
    clear = best[..., -1] - best[..., -2] > 4e-3
    assert clear.mean() > 0.98
    tokens = policy.module.generate(**inputs)[:, -logits.shape[1] :].cpu().numpy()
    assert_array_equal(tokens[clear], expected[f"greedy_tokens_{attention}"][clear])
    actions = np.stack([policy.predict(o.images, o.instruction, o.proprio, preprocess=False) for o in observations])
    clear = clear.reshape(actions.shape)
    close(actions[clear], expected[f"actions_{attention}"][clear], 1e-6)
    if platform == "libero":
        close(policy.to_env(actions)[clear], expected[f"env_actions_{attention}"][clear], 1e-6)

    records = list(map(Record, observations, expected["given_tokens"].reshape(actions.shape)))
    logprobs, entropy, _ = policy.evaluate(records, Sampling(temperature=1.6))
    close(logprobs.flatten(1), expected[f"logprobs_{attention}"], 2e-3)
    close(entropy.flatten(1), expected[f"entropy_{attention}"], 2e-3)


@pytest.mark.parametrize("device", devices())
@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("name", ["libero_l1", "aloha_film_l1"])
def test_l1_head_with_two_images_proprio_and_film(tmp_path, name, attention, device):
    expected = golden(f"{name}.npz")
    folder = published_checkpoint(tmp_path, name)
    policy, observations = load(folder, expected, name.split("_")[0], attention, device)
    features = []
    policy.module.vision_backbone.register_forward_hook(lambda _module, _inputs, output: features.append(output))
    output = policy.module(**policy.processor(observations, policy.device))
    close(features[0][:, ::16], expected["vision_features_sub"], 1e-4)
    close(output.hidden_states, expected[f"hidden_{attention}"], 2e-3)
    close(output.actions, expected[f"actions_normalized_{attention}"], 2e-4)
    actions = np.stack([policy.predict(o.images, o.instruction, o.proprio, preprocess=False) for o in observations])
    close(actions, expected[f"actions_{attention}"], 2e-4)
    if name == "libero_l1":
        close(policy.to_env(actions), expected[f"env_actions_{attention}"], 2e-4)


@pytest.mark.parametrize("device", devices())
def test_rlinfs_sequence_without_stop(tmp_path, device):
    expected, folder = golden("libero_discrete.npz"), published_checkpoint(tmp_path, "libero_discrete")
    policy, observations = load(folder, expected, "libero", "bidirectional", device, stop_token=False)
    logits = policy.module(**policy.processor(observations, policy.device)).logits
    close(logits, expected["logits_bidirectional_nostop"], 2e-3)


@pytest.mark.parametrize("device", devices())
def test_autoregressive_openvla(tmp_path, device):
    expected, folder = golden("openvla_ar.npz"), published_checkpoint(tmp_path, "common")
    policy, observations = load(folder, expected, "bridge", None, device, kind="openvla")
    output = policy.module.generate(**policy.processor(observations, policy.device), return_dict_in_generate=True)
    assert_array_equal(output.sequences[:, -7:].cpu(), expected["greedy_tokens_causal"])
    close(torch.stack(output.logits, 1)[..., 31744:32000], expected["logits_causal"], 2e-3)
    actions = [policy.predict(o.images, o.instruction, preprocess=False) for o in observations]
    close(np.stack(actions), expected["actions_causal"][:, None], 1e-6)

    logprobs, entropy, _ = policy.evaluate(
        list(map(Record, observations, expected["given_tokens"][:, None])), Sampling(temperature=1.6)
    )
    close(logprobs[:, 0], expected["logprobs_causal"], 2e-3)
    close(entropy[:, 0], expected["entropy_causal"], 2e-3)


def test_prompts_and_action_tokens(tmp_path):
    expected = golden("tokens.json")
    policy = load_policy(published_checkpoint(tmp_path, "libero_discrete"), unnorm_key="libero_10")
    for prompt in expected["prompts"]:
        assert policy.processor.prompt_ids(prompt["instruction"]) == prompt["input_ids"]
    close(policy.tokens.decode(np.array(expected["decode"]["tokens"])), expected["decode"]["values"], 1e-6)
    assert policy.tokens.encode(np.array(expected["encode"]["values"])).tolist() == expected["encode"]["tokens"]


@pytest.mark.parametrize("name", ["sq", "wide"])
def test_preprocessing_equals_tensorflows(name):
    expected = golden("preprocess.npz")
    frame = expected["sq_frame"][::-1, ::-1] if name == "sq" else expected["wide_frame"]
    assert_array_equal(images.jpeg_round_trip(frame), expected[f"{name}_jpeg"])
    assert_array_equal(images.center_crop(expected[f"{name}_resized"], 224), expected[f"{name}_cropped"])
    assert_array_equal(images.lanczos_resize(expected[f"{name}_jpeg"], 224), expected[f"{name}_resized"])
    assert_array_equal(LIBERO.preprocessor(frame), expected[f"{name}_cropped"])


def test_aloha_crops_the_raw_frame():
    expected = golden("preprocess.npz")
    assert_array_equal(ALOHA.preprocessor(expected["wide_frame"]), expected["wide_cropped_direct"])


def test_the_published_7b_config_gives_the_published_tensors():
    golden("tokens.json")
    published = SHARED / "model" / "published_metadata"
    config = json.loads((published / "config.json").read_text())
    Architecture.check(config, published)
    with torch.device("meta"):
        model = OpenVLAOFT(OpenVLAOFTConfig(**{key: config[key] for key in PUBLISHED_KEYS if key in config}))
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    assert shapes == json.loads((published / "shapes_7b.json").read_text())
    assert len(shapes) == 982
    assert shapes.keys() == json.loads((published / "model.safetensors.index.json").read_text())["weight_map"].keys()
    assert model.language_model.config.rms_norm_eps == 1e-6
