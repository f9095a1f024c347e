"""What a model is: its config, weights, text handling, decoder and stored form."""
