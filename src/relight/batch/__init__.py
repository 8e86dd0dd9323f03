"""Batch jobs: a file of requests in, and a file of results out, in OpenAI's format."""
