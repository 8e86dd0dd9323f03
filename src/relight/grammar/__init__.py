"""All that touches llguidance. It runs in the engine and in the checker's process, and never in the front."""
