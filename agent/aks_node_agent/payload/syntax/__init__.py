"""Text to plain values: JSON, YAML and shell assignments."""
