"""A small MuJoCo suite that needs no download, no GL and no GPU."""
