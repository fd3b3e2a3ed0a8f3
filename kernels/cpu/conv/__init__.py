"""Convolutions: direct, depthwise and transposed."""
