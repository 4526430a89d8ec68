"""The embedded store's SQLite database.

- `queues` and `records` are the stores, with the SQL of each operation.
- `database` runs a store's operations in transactions, on a file or in memory.
- `file` has the schema, and opens and locks the file.
- `upkeep` corrects the file for a clock that was set back, and gives its free space back.
"""
