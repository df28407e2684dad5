"""The settings: flags, variables and the config file."""
