"""Running a user's program, and gathering the findings of its child processes."""
