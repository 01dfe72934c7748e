"""The typed payload model, the agent's settings and its failures."""
