"""Torch's TF32 settings, which can be set and read without a GPU."""

from contextlib import contextmanager

import pytest
import torch
from torch import backends
from torch.utils._python_dispatch import TorchDispatchMode

from haltode.core import precision

ON_A_GPU = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul


def is_allowed():
    return any(operation.fp32_precision == "tf32" for operation in ON_A_GPU)


@contextmanager
def as_on_a_gpu():
    """Solves on the CPU then guard their precision. Afterwards the settings are torch's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(precision, "DEVICES", ("cpu",))
        try:
            yield
        finally:
            backends.cudnn.allow_tf32 = True
            torch.set_float32_matmul_precision("highest")
            for level in (backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul):
                level.fp32_precision = "none"


class Convolutions(TorchDispatchMode):
    """Notes, for each convolution or derivative of one, whether a GPU would have used TF32."""

    def __init__(self):
        super().__init__()
        self.in_tf32 = []

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        if "convolution" in function.name():
            self.in_tf32.append(is_allowed())
        return function(*arguments, **named or {})
