"""The subcommands of `lightning-bounds`. Their arguments are parsed in the module `lightning_bounds_command`."""
