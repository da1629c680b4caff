"""The `fused` engine: a halting block of linear layers, solved whole in native code."""
