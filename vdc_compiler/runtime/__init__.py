"""Compiles, caches, binds and launches. No other package calls NVRTC or the driver."""
