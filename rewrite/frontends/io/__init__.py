"""Models that commands read and write."""
