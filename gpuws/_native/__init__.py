"""Kernel cells, channels, handles and libraries: native code on live arrays."""
