"""The long-running process: its life cycle, systemd notifications and the D-Bus object."""
