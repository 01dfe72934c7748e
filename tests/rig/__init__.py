"""A throwaway AKS node in QEMU and a real control plane for it to join. See docs/testing.md."""
