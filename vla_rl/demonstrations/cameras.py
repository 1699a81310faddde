"""Matches the data set's cameras to the platform's."""

from collections.abc import Sequence

from vla_rl.errors import unknown

# Each set holds the names that published data sets use for one view.
_VIEWS = (
    {"agentview", "agentview_rgb", "agentview_image", "head_camera", "cam_head", "cam_high", "image", "image_0"},
    {"robot0_eye_in_hand", "eye_in_hand_rgb", "eye_in_hand", "wrist", "wrist_image", "cam_wrist"},
    {"left_camera", "left_wrist_image", "cam_left_wrist", "left_wrist"},
    {"right_camera", "right_wrist_image", "cam_right_wrist", "right_wrist"},
)


def _short(key: str) -> str:
    return key.removeprefix("observation.").removeprefix("images.")


def _view(key: str) -> int:
    return next((view for view, names in enumerate(_VIEWS) if _short(key) in names), len(_VIEWS))


def _is_on_arm(key: str) -> bool:
    return 0 < _view(key) < len(_VIEWS) or any(word in key.lower() for word in ("wrist", "hand", "gripper"))


def main_first(stored: Sequence[str]) -> list[str]:
    return sorted(stored, key=_view)


def find_camera(name: str, stored: Sequence[str]) -> str:
    for key in stored:
        if name in (key, _short(key)):
            return key
    raise unknown("camera in demos.cameras:", name, map(_short, stored))


def match_cameras(wanted: Sequence[str], stored: Sequence[str]) -> list[str]:
    """The stored camera for each wanted one, up to the first that has no single match."""
    matched: list[str] = []
    for name in wanted:
        free = [key for key in stored if key not in matched]
        alike = [key for key in free if _short(key) == name]
        alike = alike or [key for key in free if _view(key) == _view(name) < len(_VIEWS)]
        if name == "robot0_eye_in_hand":  # outside LIBERO's data sets, image2 may be any view
            alike = alike or [key for key in free if _short(key) == "image2"]
        if not alike and not matched and len(stored) == 1 and not (_is_on_arm(name) or _is_on_arm(stored[0])):
            alike = free  # the only camera, and nothing says that it is another view
        if len(alike) != 1:
            break
        matched += alike
    return matched
