"""The kernel on CUDA: emitted code, built by NVRTC."""
