"""Serving a policy that needs noise, executes part of its chunk, and gives the simulator's own gripper action."""

import numpy as np
import pytest
from flow_cases import golden, load, observe


def test_a_client_seeds_its_own_noise_and_gets_the_executed_actions(serve):
    policy = load("lerobot_pi0_libero", executed_actions=3, denoising_steps=1)
    (frames, text, state), served = golden("lerobot_pi0_libero")[1][0], serve(policy)
    request = {"observation/image": frames[0], "observation/wrist_image": frames[1]}
    request |= {"observation/state": state, "prompt": text}
    robot, other, rng = served.openpi(), served.openpi(), np.random.default_rng([4, 2])
    assert robot.get_server_metadata()["chunk_length"] == 3
    replies = [robot.infer(request | {"noise_seed": (4, 2)}), other.infer(request), robot.infer(request)]
    for reply, used in zip(replies, (rng, np.random.default_rng(0), rng), strict=True):
        [decision] = policy.decide(observe(policy, [(frames, text, state)]), [used])
        np.testing.assert_array_equal(reply["actions"], decision.actions)
    assert not np.allclose(replies[0]["actions"], replies[2]["actions"], atol=0.01)
    for seed in (-1, 0.5, [], "one", [1] * 9):
        with pytest.raises(RuntimeError, match="'noise_seed' must be an int"):
            robot.infer(request | {"noise_seed": seed})

    fields = {"full_image": frames[0], "wrist_image": frames[1], "state": state, "instruction": text}
    as_data = np.array(served.act(fields | {"noise_seed": [4, 2]})[1])  # OpenVLA's clients convert the gripper
    np.testing.assert_allclose(as_data[:, 6], (1 - replies[0]["actions"][:, 6]) / 2)


def test_openpis_aloha_client_gets_the_actions_for_its_padded_frames(serve):
    from openpi_client.image_tools import resize_with_pad

    policy, (frames, text, state) = load("openpi_pi05_aloha", denoising_steps=1), golden("openpi_pi05_aloha")[1][0]
    padded = resize_with_pad(frames, 224, 224).transpose(0, 3, 1, 2)
    images = dict(zip(("cam_high", "cam_left_wrist", "cam_right_wrist"), padded, strict=True))
    reply = serve(policy).openpi().infer({"images": images, "state": state, "prompt": text})
    np.testing.assert_array_equal(reply["actions"], policy.predict(frames, text, state))
