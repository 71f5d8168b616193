"""Every private PyTorch name that Lockstep uses, so that a new PyTorch release is one file's work."""

from __future__ import annotations

import torch
