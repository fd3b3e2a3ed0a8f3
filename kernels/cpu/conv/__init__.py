"""Convolutions (direct, depthwise and transposed), and pooling."""
