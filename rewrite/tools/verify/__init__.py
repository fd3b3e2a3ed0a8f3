"""Each rule as a property-based test."""
