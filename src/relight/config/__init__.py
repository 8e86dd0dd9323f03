"""Typed settings, declared once and shared by the front and the engine."""
