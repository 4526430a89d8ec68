"""The embedded store's SQLite database.

- `queues` is the queue store, with the SQL of each operation.
- `database` runs a store's operations in transactions, on a file or in memory.
- `file` has the schema, and opens and locks the file.
"""
