"""The MuJoCo model: a gantry gripper over up to four blocks. Lengths are in metres, and the table's top is at z = 0."""

import functools

import mujoco

from .tasks import COLOURS

BLOCK_HALF = 0.02
FINGER_OPEN = 0.032  # from the gripper's centre to a finger's inner face
HOME_HEIGHT = 0.12
REACH = 0.15
SCENERY_GROUP = 1  # geoms that only the video camera sees; the fingers would hide blocks from the policy


def _block(name: str, rgb: str) -> str:
    return f"""<body name="{name}" pos="0 0 {BLOCK_HALF}"><freejoint/>
      <geom size="{BLOCK_HALF} {BLOCK_HALF} {BLOCK_HALF}" rgba="{rgb} 1" mass="0.04"/></body>"""


def _finger(name: str, side: int) -> str:
    return f"""<body gravcomp="1"><joint name="{name}" axis="0 {side} 0" range="0 {FINGER_OPEN}" armature="0.05"/>
      <geom pos="0 {side * 0.004} 0.015" size="0.008 0.004 0.025" mass="0.03" rgba=".2 .22 .26 1"
            friction="1.5" contype="2" group="{SCENERY_GROUP}"/></body>"""


@functools.cache
def model(colours: tuple[str, ...] = tuple(COLOURS)) -> mujoco.MjModel:
    """With a block of each colour. The envs of a process share it: nothing writes to it."""
    return mujoco.MjModel.from_xml_string(f"""
<mujoco model="tabletop">
  <option timestep="0.01" integrator="implicitfast"/>
  <size memory="512K"/>
  <default>
    <geom type="box"/>
    <joint type="slide"/>
    <default class="scenery"><geom group="{SCENERY_GROUP}" contype="0" conaffinity="0" mass="0"/></default>
  </default>
  <worldbody>
    <geom name="table" type="plane" size="0.4 0.4 0.01" rgba=".72 .68 .62 1"/>
    <body name="gripper" gravcomp="1">
      <joint name="x" axis="1 0 0"/>
      <joint name="y" axis="0 1 0"/>
      <joint name="z" axis="0 0 1"/>
      <inertial pos="0 0 0.05" mass="0.4" diaginertia="1e-3 1e-3 1e-3"/>
      <geom class="scenery" pos="0 0 0.048" size="0.014 0.044 0.008" rgba=".85 .87 .9 1"/>
      <geom class="scenery" pos="0 0 0.256" size="0.008 0.008 0.2" rgba=".6 .63 .68 1"/>
      {_finger("left", 1)}
      {_finger("right", -1)}
    </body>
    {"".join(_block(name, COLOURS[name]) for name in colours)}
  </worldbody>
  <actuator>
    <position joint="x" kp="2500" kv="60" ctrlrange="-{REACH} {REACH}" forcerange="-40 40"/>
    <position joint="y" kp="2500" kv="60" ctrlrange="-{REACH} {REACH}" forcerange="-40 40"/>
    <position joint="z" kp="2500" kv="60" ctrlrange="0.015 0.16" forcerange="-15 40"/>
    <position joint="left" kp="150" kv="6"/>
    <position joint="right" kp="150" kv="6"/>
  </actuator>
</mujoco>""")
