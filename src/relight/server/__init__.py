"""HTTP only: each dialect turns its requests into the front's, and renders the front's deltas."""
