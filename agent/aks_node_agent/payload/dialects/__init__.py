"""The ways to spell a payload, each read into the one NodeConfig."""
