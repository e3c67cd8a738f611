"""Says once what could not be made exact."""

import logging
import warnings

_logger = logging.getLogger("npu_strategy.parallel")


class Notices:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def inform(self, message: str) -> None:
        """For an assumption that usually holds."""
        if self._is_new(message):
            # Any lower level is dropped by a script that has not set up logging.
            _logger.warning("npu_dp: %s", message)

    def warn(self, message: str) -> None:
        """For a result that probably differs from one device's."""
        if self._is_new(message):
            warnings.warn(f"npu_dp: {message}", stacklevel=2)

    def _is_new(self, message: str) -> bool:
        is_new = message not in self._given
        self._given.add(message)
        return is_new
