"""The engine process: schedule, run, sample, commit. It holds nothing that the front could not give it again."""
