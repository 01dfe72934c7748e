"""MIG layouts: their names, where instances go, and the least change that gets there."""
