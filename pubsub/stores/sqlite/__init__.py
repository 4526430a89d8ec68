"""The embedded queue store: `store` is its face, `tables` its SQL, the rest runs that SQL."""
