"""The kinds of job. Only this folder knows which kind a job or a model is."""
