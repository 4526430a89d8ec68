"""A shop whose orders reach three services through one topic. Start reading at web.py."""
