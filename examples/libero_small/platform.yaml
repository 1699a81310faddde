# LIBERO's robot, for a policy that reads one camera at 32 pixels.
base: libero
name: libero_small
cameras: [agentview]
image_size: 32
image_steps: []
