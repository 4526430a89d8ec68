"""Time, threads and tasks, as every package uses them. Not public."""
