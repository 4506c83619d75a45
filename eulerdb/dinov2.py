"""DINOv2 as a learned feature. It needs the extra `learned`, and the core never imports it."""

import hashlib
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from eulerdb.errors import Error

try:
    import torch
    import transformers
except ImportError as error:
    raise Error(f"dinov2 needs eulerdb's `learned` extra: {error}") from error

_INPUT_SIDE = 224
_BATCH_SIZE = 32
_MEAN, _STD = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], np.float32)


class Dinov2:
    """An `Embedder` that returns DINOv2's class token.

    The whole image is resized to a square, without cropping. Only safetensors files are read.

    Args:
        source: The name of a model on the Hugging Face hub, or a model's directory.
        device: A PyTorch device, such as "cuda". The default is any accelerator, or else the CPU.

    Raises:
        Error: The model cannot be loaded, or is not a DINOv2 model.

    Example:
        >>> from eulerdb.dinov2 import Dinov2
        >>> photos = db.collection("photos", learned=Dinov2())
    """

    name = "dinov2"

    def __init__(
        self, source: str | os.PathLike[str] = "facebook/dinov2-small", device: str | None = None
    ) -> None:
        try:
            model, loading_info = transformers.Dinov2Model.from_pretrained(
                os.path.expanduser(source),
                use_safetensors=True,
                dtype=torch.float32,
                output_loading_info=True,
            )
        except (OSError, ValueError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise Error(f"cannot load the model {os.fspath(source)!r}: {reason}") from error
        if loading_info["missing_keys"]:
            raise Error(f"{os.fspath(source)!r} does not hold the weights of a DINOv2 model")
        self.dim = int(model.config.hidden_size)
        self.version = _hash_weights(model)
        self._device = (
            device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        )
        self._model, self._lock = model.to(self._device).eval(), threading.Lock()

    def __call__(self, images: Sequence[Image.Image], /) -> Any:
        squares = [
            image.resize((_INPUT_SIDE, _INPUT_SIDE), Image.Resampling.BICUBIC) for image in images
        ]
        pixels = (np.array(squares, np.float32) / 255 - _MEAN) / _STD
        with self._lock, torch.inference_mode():
            batches = torch.from_numpy(pixels).permute(0, 3, 1, 2).split(_BATCH_SIZE)
            tokens = [self._model(batch.to(self._device)).pooler_output.cpu() for batch in batches]
        return torch.cat(tokens).numpy()


def _hash_weights(model: Any) -> str:
    """Hash only the values: weights' names and layout vary between versions of transformers."""
    checksum = sum(
        int(weight.detach().view(torch.int32).sum(dtype=torch.int64))
        for weight in model.parameters()
    )
    return hashlib.sha256(b"%d" % checksum).hexdigest()[:16]
