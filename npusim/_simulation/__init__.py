"""`Simulation`, its streams, events and devices as users see them, and its part as a trio clock."""
