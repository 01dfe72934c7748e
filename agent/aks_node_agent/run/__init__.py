"""One provisioning run: the lock, the candidate and accepted payloads, the reboot."""
