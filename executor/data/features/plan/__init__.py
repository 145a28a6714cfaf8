"""The compiled feature plan, which turns raw cells into a model's inputs."""
