"""What the commands that only look at a node find out: doctor, blame and status."""
