"""A session that memoizes its outputs, so that export's validation and calibration run each input once."""

from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.runtime.session import Session


class CachedSession(Session):
    def __init__(self, session: Session) -> None:
        self.inner = session
        self.device = session.device
        self.batch_size = session.batch_size
        self.output_names = session.output_names
        self._outputs_by_hash: dict[bytes, tuple[NDArray[Any], ...]] = {}

    @property
    def provider(self) -> str:
        return self.inner.provider

    def run(self, canvases: NDArray[np.uint8]) -> list[NDArray[Any]]:
        keys = [blake2b(canvas.tobytes()).digest() for canvas in canvases]
        if not all(key in self._outputs_by_hash for key in keys):
            outputs_per_canvas = zip(*self.inner.run(canvases), strict=True)
            self._outputs_by_hash.update(zip(keys, outputs_per_canvas, strict=True))
        return [np.stack(rows) for rows in zip(*(self._outputs_by_hash[key] for key in keys), strict=True)]
