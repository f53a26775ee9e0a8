"""The class gap."""
