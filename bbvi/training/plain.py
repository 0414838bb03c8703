"""Reduce state to what ``torch.load(weights_only=True)`` reads back."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

SCALARS = (type(None), bool, int, float, str, bytes, torch.dtype)


def plain(value: Any) -> Any:
    """A copy made of CPU tensors, numbers, text and their containers. Anything else is a TypeError."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return (tuple if isinstance(value, tuple) else list)([plain(item) for item in value])
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")


def split_code(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The keywords that can be stored, and the names of those that hold the user's code."""
    code = [name for name, value in keywords.items() if callable(value) and not isinstance(value, str)]
    return plain({name: value for name, value in keywords.items() if name not in code}), code
