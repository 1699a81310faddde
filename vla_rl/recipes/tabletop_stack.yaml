base: tabletop_stack_plain
