"""Registration with ``torch.distributed``, and patches to it. Parts run during ``import torch``.

Importing these modules must not load the extension module, so they are outside ``unisono.torch``.
"""
