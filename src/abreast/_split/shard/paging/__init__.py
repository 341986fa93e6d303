"""A device's shares may not fit its card. Each is then a page, which can wait in the host's memory."""
