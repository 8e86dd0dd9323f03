"""The front: it owns every live request, and supervises the engine. `LLM` and the server both stand on it."""
