"""Where messages, blobs and records are kept.

- `base` has the interfaces, and `rules` the limits that every store checks.
- `azure` is Azure Storage.
- `embedded` needs no service. It keeps queues and records in `sqlite` and blobs in `local_blobs`,
  and both of those use `disk`.
"""
