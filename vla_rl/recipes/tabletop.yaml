base: tabletop_plain
