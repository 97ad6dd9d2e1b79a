"""Calls on device tensors, through torch's vendor-neutral interface.

The core validates such a call, and later sees only host memory. The device is polled by the caller
or by a callback thread, and never by the thread that advances the groups.
"""
