"""Chooses the device and the precision."""

import os

import torch

from medreport.errors import MedreportError
from medreport.settings import unknown
from medreport.training.processes import launched
from medreport.training.recipe import Hardware


def available_devices() -> list[str]:
    """Best first."""
    cuda = (
        [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    )
    return [
        *(["cuda"] if cuda else []),
        *cuda,
        *(["mps"] if torch.backends.mps.is_available() else []),
        "cpu",
    ]


def select_device(hardware: Hardware) -> torch.device:
    """Sets the thread count and returns the device."""
    devices = available_devices()
    if hardware.device not in ("auto", *devices):
        raise unknown("hardware.device on this machine:", hardware.device, ["auto", *devices])
    if hardware.threads:
        torch.set_num_threads(hardware.threads)
    name = devices[0] if hardware.device == "auto" else hardware.device
    count = int(os.environ["WORLD_SIZE"]) if launched() else hardware.processes
    local = int(os.environ.get("LOCAL_WORLD_SIZE", count))
    if count > 1 and name != "cpu" and (name != "cuda" or local > torch.cuda.device_count()):
        raise MedreportError(
            f"{local} processes need as many CUDA devices, and hardware.device set to auto or cuda. "
            f"This machine has {torch.cuda.device_count()}. Lower hardware.processes."
        )
    return torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if launched() and name == "cuda" else name)


def compute_type(precision: str, device: torch.device) -> torch.dtype:
    """`auto` mixes precision on CUDA alone: bfloat16 where the card has it, otherwise scaled float16."""
    if precision == "auto":
        if device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if precision == "float16" and device.type != "cuda":
        raise MedreportError(f"train.precision float16 needs CUDA, not {device.type}. Use auto or bfloat16.")
    return getattr(torch, precision)
