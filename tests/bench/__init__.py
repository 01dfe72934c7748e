"""The benchmark. Each row is a function of the options that yields its figures."""
