"""Compiles a call's structure once, and runs it many times: in blocks, on the host or a device."""
