"""What every other part needs: exception classes, and locks that are safe across `fork`."""
