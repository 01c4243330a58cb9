"""Speed and memory beside PyTorch. A family is a module of rows, listed in `run.ROWS`."""

import torch

# PyG 2.8 scripts two classes as it is imported, and the newest PyTorch has no TorchScript.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda definition: definition
