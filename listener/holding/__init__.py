"""Leased messages, from their arrival to their deletion."""
