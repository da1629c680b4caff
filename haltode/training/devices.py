"""Choosing where a model runs."""

import warnings

import torch

from haltode.errors import HaltodeError


def choose_device(key: str, name: str | torch.device) -> torch.device:
    """Resolve `auto`, and check that torch can use the device. Errors call the setting `key`."""
    device = named_device(key, name)
    return checked(key, name, device, why_unusable(device))


def named_device(key: str, name: str | torch.device) -> torch.device:
    """The device that the setting stands for, which exists but has not been tried."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        count = 1 if device.type == "cpu" else torch.get_device_module(device.type).device_count()
    except RuntimeError:
        raise HaltodeError(f"{key} is {name}. Set it to auto, cpu, cuda, cuda:N or mps.") from None
    if (device.index or 0) >= count:
        raise HaltodeError(
            f"{key} is {name}, but torch {torch.__version__} finds {count} such devices on this "
            f"machine. Set {key} to auto or cpu."
        )
    return device


def why_unusable(device: torch.device) -> str | None:
    """Try one small operation on a GPU. Torch also counts cards that its build has no code for."""
    if device.type != "cuda":
        return None
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if "out of memory" not in cause:  # A card that is full now may be free in a moment.
            return (
                f"torch {torch.__version__} cannot run on {device} ({cause}); to use that card, "
                "install a build of torch that supports it"
            )
    return None


def checked(
    key: str, name: str | torch.device, device: torch.device, obstacle: str | None
) -> torch.device:
    """The device, if there is no obstacle. Otherwise `auto` takes the CPU, and a name raises."""
    if obstacle is None:
        return device
    if name != "auto":
        raise HaltodeError(f"{key} is {name}, but {obstacle}. Or set {key} to auto or cpu.")
    warnings.warn(f"{key} is auto, and takes the CPU: {obstacle}.", stacklevel=2)
    return torch.device("cpu")
