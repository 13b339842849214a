"""What a training validates, logs and saves."""
