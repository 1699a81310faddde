"""OpenVLA-OFT with its token head."""
