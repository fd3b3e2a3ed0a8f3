"""What fired in a model, and what nearly did."""
