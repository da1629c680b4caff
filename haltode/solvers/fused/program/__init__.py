"""From one sample's graph of operations to instructions, and from those to the kernel's code."""
