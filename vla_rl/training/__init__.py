"""GRPO and supervised fine-tuning: the driver's loops and the sharded learner."""
