"""The cores, memory and GPUs that a job may use."""
