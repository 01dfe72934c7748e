"""Pure functions from a payload and the machine's facts to the steps that it asks for."""
