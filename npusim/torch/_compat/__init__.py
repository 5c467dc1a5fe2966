"""Where npusim reaches into other libraries: their private names, and the names of theirs that it replaces."""
