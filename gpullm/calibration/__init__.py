"""Quantization that measures the model: with a calibration text, an importance matrix, or a target size."""

from gpullm.calibration.job import Calibration, quantize

__all__ = ["Calibration", "quantize"]
