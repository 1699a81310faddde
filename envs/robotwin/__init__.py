"""RoboTwin 2.0 on SAPIEN, from the user's own unmodified checkout."""
