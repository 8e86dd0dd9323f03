"""Between text and tokens: the tokenizer, chat templates, detokenizing and stop strings."""
