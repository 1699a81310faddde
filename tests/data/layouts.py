"""The same episodes, stored as each benchmark stores them."""

import io
import json
from typing import NamedTuple

import numpy as np
from PIL import Image

from vla_rl.config.demos import DemoSettings
from vla_rl.demonstrations.formats import open_demonstrations
from vla_rl.demonstrations.recordings import Recording
from vla_rl.platforms import ALOHA, LIBERO

LIBERO_TASKS = {"KITCHEN_SCENE3_turn_on_the_stove": "turn on the stove", "open_the_drawer": "open the drawer"}
ROBOTWIN_TASKS = {"beat_block_hammer": "beat the block", "lift_pot": "lift the pot"}
LOSSY = 4  # mean error in levels. The next frame, a turn and swapped colours all differ by over 10


class Truth(NamedTuple):
    task: str
    instruction: str
    actions: np.ndarray
    proprio: np.ndarray
    frames: dict


def image(number, height, width):
    """Red grows to the right and green downwards, and blue tells one frame from the next."""
    rows, columns = np.mgrid[:height, :width]
    blue = np.full((height, width), 20 + number * 47 % 210)
    return np.dstack([columns * 255 // width, rows * 200 // height, blue]).astype(np.uint8)


def episodes(platform=LIBERO, size=(64, 64), lengths=(7, 12, 5, 9)):
    tasks = list((ROBOTWIN_TASKS if platform is ALOHA else LIBERO_TASKS).items())
    random, made = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        actions = random.uniform(-1, 1, (length, platform.action_size)).astype(np.float32)
        actions[:, platform.gripper_dims] = (np.arange(length) < length / 2)[:, None]
        proprio = random.uniform(-1, 1, (length, platform.proprio_size)).astype(np.float32)
        if platform is ALOHA:
            proprio[1:] = actions[:-1]
        frames = {
            camera: np.stack([image(step + 2 * view + 3 * number, *size) for step in range(length)])
            for view, camera in enumerate(platform.cameras)
        }
        made.append(Truth(*tasks[number * len(tasks) // len(lengths)], actions, proprio, frames))
    return made


def read(path, platform=LIBERO, **keys):
    return open_demonstrations(DemoSettings(path=path, **keys), platform)


def assert_same(data, truths, loss=0, named_tasks=True):
    assert len(data) == len(truths)
    random = np.random.default_rng(0)
    for index in random.permutation(len(data)).tolist():
        episode, truth = data[index], truths[index]
        assert episode.task == (truth.task if named_tasks else truth.instruction)
        assert episode.instructions[0] == truth.instruction
        np.testing.assert_array_equal(episode.actions, truth.actions, strict=True)
        np.testing.assert_array_equal(episode.proprio, truth.proprio, strict=True)
        assert list(data.cameras) == list(truth.frames)
        every = random.permutation(len(truth.actions)).tolist()
        for camera, frames in truth.frames.items():
            for steps in (every, [len(every) - 1, 0, 0], *([step] for step in every[:3])):
                found = np.stack(episode.frames(camera, steps))
                assert found.dtype == np.uint8
                assert np.abs(found.astype(int) - frames[steps]).mean(axis=(1, 2, 3)).max() <= loss


def png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def jpeg(frame, **options):
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=95, **options)
    return file.getvalue()


def recordings(truths, failed=()):
    for number, truth in enumerate(truths):
        frames = {camera: [png(frame) for frame in frames] for camera, frames in truth.frames.items()}
        yield Recording(*truth[:4], frames, number not in failed)


def simulator_actions(truth):
    return LIBERO.to_env(truth.actions)


def write_libero(folder, truths, original):
    """As LIBERO's create_dataset.py, or as OpenVLA's regeneration, whose numbers have gaps."""
    import h5py

    folder.mkdir(exist_ok=True)
    for number, truth in enumerate(truths):
        actions, rows = simulator_actions(truth), np.arange(len(truth.actions))
        if original:
            pause = np.r_[np.zeros(6), actions[1, 6]]
            actions, rows = np.insert(actions, 2, pause, axis=0), np.insert(rows, 2, 0)
            actions, rows = np.vstack([np.full(7, -1), actions]), np.r_[rows, 0]  # each row is seen after its action
        with h5py.File(folder / f"{truth.task}_demo.hdf5", "a") as file:
            data = file.require_group("data")
            if original:
                data.attrs["problem_info"] = json.dumps({"language_instruction": truth.instruction})
                data.attrs["macros_image_convention"] = "opengl"
            demo, state = data.create_group(f"demo_{9 * number + 2}"), truth.proprio[rows].astype(float)
            demo["actions"], demo["obs/ee_states"], demo["obs/gripper_states"] = actions, state[:, :6], state[:, 6:]
            demo["obs/joint_states"], demo["dones"] = np.zeros((len(rows), 7)), np.zeros(len(rows), np.uint8)
            for name, frames in zip(("agentview_rgb", "eye_in_hand_rgb"), truth.frames.values(), strict=True):
                demo[f"obs/{name}"] = frames[rows, ::-1, ::-1]
    return folder


def write_robotwin(folder, truths):
    """As RoboTwin's pkl2hdf5.py."""
    import cv2
    import h5py

    for number, truth in enumerate(truths):
        home = folder / truth.task / "demo_clean"
        for part in ("data", "instructions"):
            (home / part).mkdir(parents=True, exist_ok=True)
        instructions = {"seen": [truth.instruction, f"please {truth.instruction}"], "unseen": ["kept for evaluation"]}
        (home / f"instructions/episode{9 * number + 2}.json").write_text(json.dumps(instructions))
        with h5py.File(home / f"data/episode{9 * number + 2}.hdf5", "w") as file:
            file["joint_action/vector"] = np.vstack([truth.proprio, truth.actions[-1]]).astype(float)
            for camera, frames in ({"front_camera": truth.frames["left_camera"]} | truth.frames).items():
                files = [cv2.imencode(".jpg", frame)[1].tobytes() for frame in [*frames, frames[0]]]
                file.create_dataset(f"observation/{camera}/rgb", data=files, dtype=f"S{max(map(len, files))}")
    return folder


def write_robotwin_pairs(folder, truths, marked=lambda number: True, robot="aloha_agilex"):
    """As RoboTwin's collector of today. `marked` says which episodes have JPEGs that are marked as RGB."""
    import h5py

    joints = {"left_arm": slice(6), "left_ee": slice(6, 7), "right_arm": slice(7, 13), "right_ee": slice(13, 14)}
    for number, truth in enumerate(truths):
        (home := folder / "demo_clean" / truth.task / robot / "data").mkdir(parents=True, exist_ok=True)
        with h5py.File(home / f"episode_{number:07d}.hdf5", "w") as file:
            file["instructions"] = json.dumps([truth.instruction, f"please {truth.instruction}"])
            for group, rows in (("state", truth.proprio), ("action", truth.actions)):
                file.update({f"{group}/{name}_joint_states": rows[:, part] for name, part in joints.items()})
            for camera, frames in zip(("head", "left_wrist", "right_wrist"), truth.frames.values(), strict=True):
                files = [
                    jpeg(frame, comment=b"XPL-RGB1") if marked(number) else jpeg(frame[..., ::-1]) for frame in frames
                ]
                file[f"vision/cam_{camera}/colors"] = np.array(files)
    return folder


def write_aloha(folder, truths, compressed):
    """As ACT's record_episodes.py, or as Mobile ALOHA's, which pads JPEG files to the rows of a matrix."""
    import h5py

    folder.mkdir()
    for number, truth in enumerate(truths):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = truth.actions, truth.proprio
            for camera, frames in zip(("high", "left_wrist", "right_wrist"), truth.frames.values(), strict=True):
                padded = np.array([jpeg(frame) for frame in frames]).view(np.uint8).reshape(len(frames), -1)
                file[f"observations/images/cam_{camera}"] = padded if compressed else frames
    return folder


def write_lerobot_v2(folder, truths, gripper=(-1, 1)):
    """With the keys of openpi's LIBERO set. `gripper` is the stored action for open and for closed."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    tasks = list(dict.fromkeys(truth.instruction for truth in truths))
    for part in ("meta", "data/chunk-000", "data/chunk-001"):
        (folder / part).mkdir(parents=True)
    for number, truth in enumerate(truths):
        actions = truth.actions.copy()
        actions[:, 6] = np.where(actions[:, 6], *gripper)
        columns = {"actions": list(actions), "state": list(truth.proprio), "episode_index": [number] * len(actions)}
        columns["task_index"] = [tasks.index(truth.instruction)] * len(actions)
        for name, frames in zip(("image", "wrist_image"), truth.frames.values(), strict=True):
            columns[name] = [{"bytes": png(frame), "path": None} for frame in frames]
        file = folder / f"data/chunk-{number // 3:03d}/episode_{number:06d}.parquet"
        pq.write_table(pa.table(columns), file, row_group_size=4)
    kinds = {"wrist_image": "image", "image": "image", "state": "float32", "actions": "float32"}
    info = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 3}
    info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    info["features"] = {key: {"dtype": kind} for key, kind in kinds.items()}
    (folder / "meta/info.json").write_text(json.dumps(info))
    listings = {
        "tasks": [{"task_index": number, "task": task} for number, task in enumerate(tasks)],
        "episodes": [{"episode_index": number, "length": len(truth.actions)} for number, truth in enumerate(truths)],
    }
    for name, lines in listings.items():
        (folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
