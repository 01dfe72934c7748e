"""Turns a fresh Azure VM into an AKS Kubernetes node.

Every Python name in this package is internal. The public contract is the command line, its JSON
output and exit codes, the settings and the D-Bus interface.
"""

__version__ = "0.2.0"
