# LIBERO asks a question on stdin unless it finds a config.yaml. None of its keys are used here.
{}
