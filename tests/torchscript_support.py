"""PyTorch 2.16 has no TorchScript."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
