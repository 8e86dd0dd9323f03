"""What a model's files say of it, without its weights. The front and the engine both read these."""
