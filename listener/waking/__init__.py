"""When to read a queue, with how many workers, and when to sleep."""
