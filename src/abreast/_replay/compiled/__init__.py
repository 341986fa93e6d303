"""`torch.compile`: the script's graphs are recorded as any call is, and Inductor fuses each device's program."""
