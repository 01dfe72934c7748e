"""From a source, through envelopes and a dialect, to a validated NodeConfig."""
