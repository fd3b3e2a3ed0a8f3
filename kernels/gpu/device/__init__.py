"""The Triton code that runs on the device. The package above launches it."""
