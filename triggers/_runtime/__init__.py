"""Time, threads and tasks, as all three packages use them. Not public."""
