"""Use tensors that a Go process holds, from PyTorch, NumPy or CuPy, without copying.

with gpumem.attach("/run/model.sock") as shared:
    weights = {name: torch.from_dlpack(tensor) for name, tensor in shared.items()}
"""

from ._attachment import Attachment, attach
from ._channel import Channel
from ._errors import Error, NotFoundError, PeerGoneError
from ._reaper import defer_releases
from ._tensor import Tensor

__all__ = ["Attachment", "Channel", "Error", "NotFoundError", "PeerGoneError", "Tensor", "attach", "defer_releases"]
