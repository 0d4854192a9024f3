"""Where weights wait, and streaming them to the device."""
