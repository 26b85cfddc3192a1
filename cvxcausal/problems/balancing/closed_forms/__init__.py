"""Boxes, balls and norms among the user's terms, which need no conic solver."""
