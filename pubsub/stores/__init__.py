"""Queue stores and blob stores: Azure Storage, and SQLite on disk or in memory."""
