"""Jobs: from files to a trained model, and from a model and files to scores."""
