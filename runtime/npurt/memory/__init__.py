"""Simulated addresses, the real bytes behind them, and exact sets of bytes."""
