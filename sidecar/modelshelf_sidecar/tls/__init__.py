"""TLS for reads, with helper processes that decrypt large ones.

Python decrypts 16 KiB in each call, so one interpreter cannot pass about 1 GB/s. A helper imports
only this package and the standard library, which keeps it small and quick to start.
"""
