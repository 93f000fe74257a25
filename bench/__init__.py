"""Strop against its peers on the reference workloads. Run `python -m bench --help`."""
