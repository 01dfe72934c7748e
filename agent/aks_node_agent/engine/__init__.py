"""Compares steps with the machine, applies what differs and reads it back."""
