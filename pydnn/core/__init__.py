"""What every primitive shares: memory, attributes, errors, argument checks and the log."""
