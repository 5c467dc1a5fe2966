"""Profiles: the rules of a platform and the figures of a device, as data. The TOML files are the shipped ones."""
