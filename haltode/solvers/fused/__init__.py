"""The `fused` engine: the user's functions traced to a program, and solved whole in native code.

`tracing` turns the functions into a graph of operations on one sample's numbers. `steps` builds a
program around that for each pass, with the tools of `program`. The kernel in `csrc` runs it, on a
CPU (`native.py`) or on a GPU (`gpu`).
"""
