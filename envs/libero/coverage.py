"""Triangle culling: finds the triangles that can change a frame. Of a bowl's 42,000, about a tenth cover a sample."""

import math

import numba
import numpy as np

# The most, in metres, by which the graphics driver's position of a point may differ from ours: it computes in
# float32, and our result is reused for a mesh that has barely moved.
_DRIFT = 6e-6
_LARGE = 16  # pixels of a triangle's box, above which it is not worth looking at each sample
_LEFT, _RIGHT, _BELOW, _ABOVE, _TOO_NEAR, _TOO_FAR, _BEHIND_MIRROR = (1 << bit for bit in range(7))


@numba.njit(cache=True, error_model="numpy")
def mark_covering(points, faces, pose, lens, mirror, window, samples, keep):  # type: ignore[no-untyped-def]
    """Sets `keep` for each face that may cover a sample in the window. Returns whether such a mesh may be clipped.

    pose: [3, 4], from the mesh to the camera's right, up and forward
    lens: the focal length and the frame's side in pixels, the near and far planes, and the driver's grid in pixels
    mirror: a plane in the camera's space, whose reflection of the mesh is meant; or zeros
    window: left, right, bottom and top, in pixels
    samples: [samples, 2], their positions in a pixel
    """
    focal, side, near, far, grid = lens[0], lens[1], lens[2], lens[3], lens[4]
    mirrored = mirror[0] != 0 or mirror[1] != 0 or mirror[2] != 0
    screen = np.empty((len(points), 3))  # x, y and how far either may be off
    outside, doubtful = np.empty(len(points), np.uint8), np.empty(len(points), np.bool_)
    clipped, all_outside = False, 255
    for i in range(len(points)):
        p, q, r = points[i, 0], points[i, 1], points[i, 2]
        x = pose[0, 0] * p + pose[0, 1] * q + pose[0, 2] * r + pose[0, 3]
        y = pose[1, 0] * p + pose[1, 1] * q + pose[1, 2] * r + pose[1, 3]
        z = pose[2, 0] * p + pose[2, 1] * q + pose[2, 2] * r + pose[2, 3]
        height = mirror[0] * x + mirror[1] * y + mirror[2] * z + mirror[3] if mirrored else 1.0
        x, y, z = x - 2 * height * mirror[0], y - 2 * height * mirror[1], z - 2 * height * mirror[2]
        x, y = focal * x + side / 2 * z, focal * y + side / 2 * z
        margin = 2 * _DRIFT * (focal + side)
        outside[i] = (
            _LEFT * (x < window[0] * z - margin)
            | _RIGHT * (x > window[1] * z + margin)
            | _BELOW * (y < window[2] * z - margin)
            | _ABOVE * (y > window[3] * z + margin)
            | _TOO_NEAR * (z < near / 2)
            | _TOO_FAR * (z > 2 * far)
            | _BEHIND_MIRROR * (height < -2 * _DRIFT)
        )
        inside = min(x, y) > margin and max(x, y) < side * z - margin and 1.01 * near < z < far / 2
        doubtful[i] = not inside or height < 2 * _DRIFT
        clipped |= doubtful[i]
        all_outside &= outside[i]
        scale = 1 / z
        screen[i, 0], screen[i, 1], screen[i, 2] = x * scale, y * scale, grid + _DRIFT * (focal + side) * scale
    if all_outside:
        return False

    found = False
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        if outside[a] & outside[b] & outside[c]:
            continue
        if mirrored:
            b, c = c, b
        if doubtful[a] or doubtful[b] or doubtful[c] or _may_cover(screen, a, b, c, samples):
            keep[face] = found = True
    return found and clipped


@numba.njit(inline="always")
def _may_cover(screen, a, b, c, samples):  # type: ignore[no-untyped-def]
    ax, ay, bx, by, cx, cy = screen[a, 0], screen[a, 1], screen[b, 0], screen[b, 1], screen[c, 0], screen[c, 1]
    slack = max(screen[a, 2], screen[b, 2], screen[c, 2])
    left, right = min(ax, bx, cx) - slack, max(ax, bx, cx) + slack
    bottom, top = min(ay, by, cy) - slack, max(ay, by, cy) + slack
    error = 2 * slack * (right - left + top - bottom)  # of twice the area of any triangle in that box
    if (bx - ax) * (cy - ay) - (by - ay) * (cx - ax) < -error:
        return False  # it faces away
    if (right - left) * (top - bottom) > _LARGE:
        return True
    for sample in range(len(samples)):
        dx, dy = samples[sample, 0], samples[sample, 1]
        for row in range(math.ceil(bottom - dy), math.floor(top - dy) + 1):
            for column in range(math.ceil(left - dx), math.floor(right - dx) + 1):
                x, y = column + dx, row + dy
                ab = (ax - x) * (by - y) - (ay - y) * (bx - x)
                bc = (bx - x) * (cy - y) - (by - y) * (cx - x)
                ca = (cx - x) * (ay - y) - (cy - y) * (ax - x)
                if min(ab, bc, ca) >= -error:
                    return True
    return False
