"""Observes what a call to a network does: its functions, its operators, and which elements depend on which."""
