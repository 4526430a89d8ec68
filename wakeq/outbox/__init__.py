"""Publishes items if and only if a database transaction commits, for any database library.

1. `core` encodes the items as `rows`, and its caller inserts them in the transaction.
2. Before the commit, a *reminder* is stored: a delayed item that has a listener read the table.
3. After the commit, a `relay` sends the rows in the background, and then deletes them.
4. If the process dies in between, the reminder reaches a listener, whose relay sends what is left.

A row is deleted only once its items are stored and covered, so a crash causes at most a repeat.
`database` has what `wakeq.sqlalchemy` and `wakeq.django` each provide.
"""
