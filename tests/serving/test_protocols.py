"""Each stock client's request, as its own code builds it, against `predict`."""

import contextlib
import json

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from helpers import SHIPPED, python, random_checkpoint
from vla_rl import InputError, load_policy
from vla_rl.preprocessing import Preprocessor
from vla_rl.serving import wire
from vla_rl.serving.protocols import Protocols
from vla_rl.utils import images

TEXT = "put the bowl on the plate"
equal = np.testing.assert_array_equal


def frames(count, height, width):
    return list(np.random.default_rng(0).integers(1, 256, (count, height, width, 3), np.uint8))


@pytest.fixture(scope="module")
def arm(tiny_checkpoint):
    return load_policy(tiny_checkpoint, num_images=2)


@pytest.fixture(scope="module")
def aloha(tmp_path_factory):
    return load_policy(random_checkpoint(tmp_path_factory.mktemp("aloha"), 14, 14, "aloha"), "aloha_6", num_images=3)


@pytest.fixture
def shown(monkeypatch):
    """Records the frames that reach a policy."""

    def watch(policy):
        seen, act = [], policy.act
        monkeypatch.setattr(
            policy, "act", lambda batch, *rest: seen.extend(o.images for o in batch) or act(batch, *rest)
        )
        return seen

    return watch


def test_the_general_form_is_predict_then_to_env(serve, arm, shown):
    cameras, seen = dict(zip(arm.cameras, frames(2, 224, 224), strict=True)), shown(arm)
    client = serve(arm).openpi()
    assert client.get_server_metadata()["cameras"] == ["agentview", "robot0_eye_in_hand"]
    reply = client.infer({"images": dict(reversed(cameras.items())), "prompt": TEXT, "unused": np.array(["text"])})
    equal(reply["actions"], arm.to_env(arm.predict(cameras, TEXT)))
    equal(*seen)
    assert set(reply["actions"][:, 6]) <= {-1, 1} and reply["server_timing"]["infer_ms"] > 0


def test_openpis_libero_client_has_resized_and_done_nothing_else(serve, arm, shown):
    from openpi_client.image_tools import resize_with_pad

    sent, seen = [resize_with_pad(frame, 224, 224) for frame in frames(2, 256, 256)], shown(arm)
    request = {"observation/image": sent[0], "observation/wrist_image": sent[1], "observation/state": np.zeros(8)}
    actions = serve(arm).openpi().infer(request | {"prompt": TEXT})["actions"]
    wanted = [images.center_crop(images.jpeg_round_trip(frame), 224) for frame in sent]
    equal(seen[0], wanted)
    equal(actions, arm.to_env(arm.predict(wanted, TEXT, preprocess=False)))


@pytest.mark.parametrize(("height", "rows"), [(480, slice(28, 196)), (478, slice(28, 195)), (640, slice(None))])
def test_openpis_aloha_client_sends_channels_first_with_bars_and_no_prompt(serve, aloha, shown, height, rows):
    from openpi_client.image_tools import resize_with_pad

    sent, seen = [resize_with_pad(frame, 224, 224) for frame in frames(4, height, 640)], shown(aloha)
    names = ("cam_right_wrist", "cam_low", "cam_high", "cam_left_wrist")
    request = {"state": np.zeros(14), "images": {n: f.transpose(2, 0, 1) for n, f in zip(names, sent, strict=True)}}
    actions = serve(aloha, instruction=TEXT).openpi().infer(request)["actions"]
    equal(actions, aloha.predict([sent[index][rows] for index in (2, 3, 0)], TEXT))
    equal(*seen)
    assert seen[0].any(axis=(2, 3)).all()


@pytest.mark.parametrize("client_resizes", [True, False])
def test_ofts_client_gets_a_chunk_in_the_datas_convention_and_no_step_twice(serve, arm, shown, client_resizes):
    raw, seen = frames(2, 256, 256), shown(arm)
    sent = [Preprocessor(224, ("jpeg", "lanczos"))(frame) for frame in raw] if client_resizes else raw
    request = {"wrist_image": sent[1], "full_image": sent[0], "state": np.zeros(8), "instruction": TEXT}
    status, chunk = serve(arm).act(request)
    assert status == 200 and isinstance(chunk, list)
    equal(chunk, arm.predict(raw, TEXT))
    equal(*seen)
    assert not np.array_equal(chunk, arm.to_env(chunk))


def test_ofts_wrist_cameras_go_in_the_order_sent(serve, aloha, shown):
    head, left, right = frames(3, 224, 224)
    seen, served = shown(aloha), serve(aloha)
    request = {"full_image": head, "z_wrist": left, "a_wrist": right, "instruction": TEXT}
    equal(served.act(request)[1], aloha.predict([head, left, right], TEXT))
    equal(*seen)
    del request["a_wrist"]
    assert "the request has only ['full_image', 'z_wrist']" in served.act(request)[1]


def test_openvlas_client_gets_one_bare_action_also_encoded_twice(serve, tiny_foreign):
    import json_numpy

    policy = load_policy(tiny_foreign, preset="openvla")
    served, request = serve(policy), {"image": frames(1, 256, 256)[0], "instruction": TEXT}
    wanted = policy.predict(request["image"], TEXT)[0]
    for key in (None, "libero_spatial", "libero_spatial_no_noops"):
        action = served.act(request | {"unnorm_key": key})[1]
        assert isinstance(action, np.ndarray) and action.shape == (7,)
        equal(action, wanted)
    equal(json_numpy.loads(served.act({"encoded": json_numpy.dumps(request)})[1]), wanted)
    status, error = served.act(request | {"unnorm_key": "bridge_orig"})
    assert status == 400 and "'bridge_orig'" in error and "model.unnorm_key" in error

    printed = python(f"""
import sys
sys.modules["simplejson"] = None  # requests would prefer it, and json_numpy does not patch it
import json_numpy, numpy, requests
json_numpy.patch()
request = dict(image=numpy.zeros((256, 256, 3), numpy.uint8), instruction="wait")
print(requests.post("http://{served.address}/act", json=request).json().tolist())
""").stdout
    equal(json.loads(printed), policy.predict(np.zeros((256, 256, 3), np.uint8), "wait")[0])


def test_an_l1_head_and_a_state_in_each_form(serve):
    policy = load_policy(SHIPPED, "tabletop", head="l1", adapt=True)
    served, frame, state = serve(policy), frames(1, 32, 32)[0], np.float32([0.01, 0.02, 0.05, 0])
    client, wanted = served.openpi(), policy.predict(frame, TEXT, state)
    assert not np.array_equal(wanted, policy.predict(frame, TEXT, -state))
    for form in (state, state.tolist(), list(state), state.astype(">f8")):
        equal(client.infer({"images": {"wrist": frame}, "state": form, "prompt": TEXT})["actions"], wanted)
        equal(served.act({"full_image": frame, "state": form, "instruction": TEXT})[1], wanted)


@settings(max_examples=25)
@given(arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(max_dims=3)))
def test_arrays_cross_the_real_encoders_both_ways(array):
    import json_numpy
    from openpi_client import msgpack_numpy

    equal(wire.read_array(wire.read_msgpack(msgpack_numpy.packb({"a": array.T}))["a"], "a"), array.T, strict=True)
    equal(wire.read_array(wire.read_json(json_numpy.dumps({"a": array.T}))["a"], "a"), array.T, strict=True)
    equal(msgpack_numpy.unpackb(msgpack.packb(wire.packed_array(array))), array, strict=True)
    equal(json_numpy.loads(json.dumps(wire.json_array(array))), array, strict=True)


_PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=25)
@given(_PLAIN)
def test_any_value_in_any_place_is_read_or_named(tabletop, value):
    protocols, frame, state = Protocols(tabletop), frames(1, 32, 32)[0], np.zeros(4)
    openpi = {"images": {"wrist": wire.packed_array(frame)}, "state": wire.packed_array(state), "prompt": TEXT}
    openvla = {"image": wire.json_array(frame), "state": wire.json_array(state), "instruction": TEXT}

    def corrupted(tree):
        yield value
        for key, inner in tree.items() if isinstance(tree, dict) else ():
            yield from (tree | {key: changed} for changed in corrupted(inner))

    for read, write, request in (
        (protocols.read_openpi, msgpack.packb, openpi),
        (protocols.read_openvla, json.dumps, openvla),
    ):
        for changed in corrupted(request | {"unnorm_key": None}):
            with contextlib.suppress(InputError):
                observation = read(write(changed)).observation
                assert observation.images.shape == (1, 32, 32, 3) and np.isfinite(observation.proprio).all()
