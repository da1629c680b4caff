"""The `fused` engine: the user's functions traced to a program, and solved whole in native code.

`tracing` turns the functions into a graph of operations on one sample's numbers, and `program`
differentiates that graph, and encodes it or emits it as C++. The kernel in `csrc` runs the result,
on a CPU or a GPU. `gpu` launches it there.
"""
