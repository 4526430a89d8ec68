"""A billing run in three stages that sleep between batches. Start reading at worker.py."""
