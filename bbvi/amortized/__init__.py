"""Inference with an encoder: log ratios row by row, their gradients, the schedule and the fitted q."""
