"""OpenVLA-OFT, with its token head or its L1 head, and autoregressive OpenVLA."""
