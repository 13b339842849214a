"""Loss scaling for float16. Unlike `GradScaler`, it has the overflowed batch tried again, so that none is lost."""

import math

import torch

from ...utils.logging import log_message

INITIAL_SCALE = 1024.0
GROWTH_INTERVAL = 1000  # successful steps


class LossScaler:
    def __init__(self, precision: torch.dtype) -> None:
        self.precision = precision
        self.scale = INITIAL_SCALE if precision == torch.float16 else 1.0
        self.successful_step_count = 0

    def record_success(self) -> None:
        self.successful_step_count += 1
        if self.precision == torch.float16 and self.successful_step_count % GROWTH_INTERVAL == 0:
            self.scale *= 2

    def record_failure(self, iteration: int, loss: float) -> bool:
        """Lower the scale or raise the precision after a non-finite step. Return whether a retry can help."""
        if self.precision != torch.float16:
            return False
        if math.isfinite(loss) and self.scale > 1:
            self.scale /= 2
        else:  # Some GPUs, the GTX 16 series above all, give NaN in half precision at any scale.
            log_message(f"Half precision gave NaN at iteration {iteration}. Continuing in float32.")
            self.precision, self.scale = torch.float32, 1.0
        return True
