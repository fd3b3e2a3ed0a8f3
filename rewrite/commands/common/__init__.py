"""What the commands share: options, input files, output and progress."""
