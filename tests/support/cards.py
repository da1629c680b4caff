"""GPUs that torch counts, of which it can run on only some."""

import torch

PASCAL, AMPERE, HOPPER = (6, 1), (8, 0), (9, 0)
NO_CODE = "CUDA error: no kernel image is available for execution on the device\nFor debugging..."


def pretend(assign, capabilities, error=NO_CODE):
    """`assign` is a `setattr`. Returns a list that gains the index of each card tried."""
    ones, tried = torch.ones, []

    def ones_on_a_card(*shape, device=None, **options):
        if device is not None and (device := torch.device(device)).type == "cuda":
            tried.append(device.index or 0)
            if capabilities[tried[-1]] == PASCAL:
                raise torch.AcceleratorError(error)
            device = "cpu"
        return ones(*shape, device=device, **options)

    assign(torch, "ones", ones_on_a_card)
    assign(torch.cuda, "is_available", lambda: bool(capabilities))
    assign(torch.cuda, "device_count", lambda: len(capabilities))
    assign(torch.cuda, "get_device_capability", lambda card: capabilities[card.index or 0])
    return tried
