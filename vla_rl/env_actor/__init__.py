"""The env actor process: simulators and image preprocessing. It imports no torch."""
